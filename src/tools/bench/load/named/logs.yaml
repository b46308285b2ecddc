# Log shippers: lines without keys, in large compressed batches, for one indexer.
partitions: 12
producers: 20
record-size: 400
compressible: 80
compression: zstd
batch-size: 128KiB
linger: 50ms
rate: 100000
pace: random
consumers: 3

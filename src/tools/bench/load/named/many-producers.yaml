# A fleet whose members each send a small record now and then, so that a request holds one record.
partitions: 24
producers: 2000
record-size: 200
keys: 100000
rate: 10000
pace: random
consumers: 4

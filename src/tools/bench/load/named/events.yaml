# Services that publish keyed events, some keys far more often than others, for three other services.
partitions: 24
producers: 8
record-size: 500
keys: 100000
key-skew: 0.9
compression: lz4
rate: 20000
pace: random
groups: 3
consumers: 2

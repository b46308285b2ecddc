# A shared cluster: many topics, each with little traffic and a group of its own.
topics: 20
partitions: 100
producers: 1
record-size: 500
keys: 100000
rate: 20000
pace: random
consumers: 2

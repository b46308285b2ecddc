# Three nodes on one host, each a broker and a voter. In this folder: docker compose up --build --wait
# Clients on the host connect to localhost:19092, and other containers to spool-1:9092.
# Nothing here is encrypted or authenticated, so the ports are published on loopback only.
name: spool

x-settings: &settings
  KAFKA_PROCESS_ROLES: broker,controller
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@spool-1:9093,2@spool-2:9093,3@spool-3:9093
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093,HOST://:9094
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
  KAFKA_INTER_BROKER_LISTENER_NAME: PLAINTEXT
  # The nodes share the host's CPUs. Pinned, they would all take the same ones.
  KAFKA_SPOOL_CORES: 2
  KAFKA_SPOOL_PIN: "false"
  KAFKA_SPOOL_SPIN_US: 0

x-node: &node
  build:
    context: ..
    dockerfile: tuning/Dockerfile
  security_opt:
    # For io_uring in place of threads: see docs/install.md.
    #- seccomp=seccomp.json
    - no-new-privileges:true
  cap_drop: [ALL]
  read_only: true
  ulimits:
    nofile: 524288
  restart: unless-stopped
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, spool, topics, list]
    interval: 5s
    timeout: 10s
    start_period: 1m

services:
  spool-1:
    <<: *node
    ports: ["127.0.0.1:19092:9094"]
    volumes: ["data-1:/var/lib/spool"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 1
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://spool-1:9092,HOST://localhost:19092

  spool-2:
    <<: *node
    ports: ["127.0.0.1:29092:9094"]
    volumes: ["data-2:/var/lib/spool"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://spool-2:9092,HOST://localhost:29092

  spool-3:
    <<: *node
    ports: ["127.0.0.1:39092:9094"]
    volumes: ["data-3:/var/lib/spool"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://spool-3:9092,HOST://localhost:39092

volumes:
  data-1:
  data-2:
  data-3:

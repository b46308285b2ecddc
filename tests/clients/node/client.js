// kafkajs, behind the line protocol of ../matrix/program.py.
'use strict';

const readline = require('node:readline');
const { setTimeout } = require('node:timers/promises');
const { Kafka, Partitioners, logLevel } = require('kafkajs');

// kafkajs would log to standard output, which belongs to the protocol.
const logCreator = () => (entry) => console.error(JSON.stringify(entry.log));

async function produce({ kafka, options, say, leave }) {
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner, retry: { retries: 30 } });
  await producer.connect();
  let next = Number(options.from);
  do {
    const messages = [];
    for (const end = Number(options.to ?? next + Number(options.batch)); next < end; next++) {
      messages.push({ key: `key-${next % 50}`, value: `${next}` });
    }
    // Its retry skips the brokers that have answered, and so drops a partition that has moved to one of them.
    for (const part of options.to ? [messages] : messages.map((message) => [message])) {
      await producer.send({ topic: options.topic, messages: part });
    }
    say('acknowledged', next);
  } while (!options.to && (await Promise.race([leave, setTimeout(100, true)])));
  await producer.disconnect();
}

async function consume({ kafka, options, say, leave }) {
  const consumer = kafka.consumer({
    groupId: options.group,
    heartbeatInterval: Number(options.heartbeat),
    sessionTimeout: Number(options.session),
    // It sends heartbeats only between fetches.
    maxWaitTimeInMs: Number(options.heartbeat),
    // It repeats a commit at a coordinator that has moved until it crashes, and then joins under a new id.
    ...(options.failover && { retry: { retries: 2 }, rebalanceTimeout: 4000 }),
  });
  let owned = [];
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    owned = (payload.memberAssignment[options.topic] ?? []).map((partition) => `${options.topic}:${partition}`);
    say('assigned', ...owned);
  });
  consumer.on(consumer.events.REBALANCING, () => say('revoked', ...owned.splice(0)));
  consumer.on(consumer.events.CRASH, ({ payload }) => {
    if (options.failover && payload.restart) {
      say('revoked', ...owned.splice(0));
    } else {
      say('failed', JSON.stringify(`${payload.error}`));
    }
  });

  await consumer.connect();
  await consumer.subscribe({ topics: [options.topic], fromBeginning: true });
  await consumer.run({
    autoCommit: false,
    eachBatch: async ({ batch: { topic, partition, messages } }) => {
      for (const { offset, key, value } of messages) {
        say('record', `${topic}:${partition}`, offset, key, value);
      }
      const offset = `${Number(messages.at(-1).offset) + 1}`;
      await consumer.commitOffsets([{ topic, partition, offset }]);
      say('committed', `${topic}:${partition}`, offset);
    },
  });
  await leave;
  say('closing');
  await consumer.disconnect();
}

const members = new Map();

function obey(line) {
  const [command, name, ...words] = line.split(' ');
  if (command === 'leave') {
    members.get(name)();
    return;
  }
  const task = {
    kafka: new Kafka({
      brokers: process.argv[2].split(','),
      clientId: name,
      // The default of one second is too short for a busy machine.
      connectionTimeout: 30000,
      retry: { maxRetryTime: 500 },
      logLevel: logLevel.WARN,
      logCreator,
    }),
    options: Object.fromEntries(words.map((word) => word.split('='))),
    say: (...event) => console.log([name, ...event].join(' ')),
    leave: new Promise((resolve) => members.set(name, resolve)),
  };
  ({ produce, join: consume })[command](task).then(
    () => task.say('done'),
    (error) => task.say('failed', JSON.stringify(`${error}`)),
  );
}

console.log(require('kafkajs/package.json').version);
readline
  .createInterface({ input: process.stdin })
  .on('line', obey)
  .on('close', () => process.exit(0));

// kafkajs, behind the line protocol of ../matrix/program.py.
'use strict';

const readline = require('node:readline');
const { Kafka, Partitioners, logLevel } = require('kafkajs');

// kafkajs would log to standard output, which belongs to the protocol.
const logCreator = () => (entry) => console.error(JSON.stringify(entry.log));

async function produce({ kafka, options }) {
  const messages = [];
  for (let n = Number(options.from); n < Number(options.to); n++) {
    messages.push({ key: `key-${n % 50}`, value: `${n}` });
  }
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
  await producer.connect();
  await producer.send({ topic: options.topic, messages });
  await producer.disconnect();
}

async function consume({ kafka, options, say, leave }) {
  const consumer = kafka.consumer({
    groupId: options.group,
    heartbeatInterval: Number(options.heartbeat),
    sessionTimeout: Number(options.session),
    // It sends heartbeats only between fetches.
    maxWaitTimeInMs: Number(options.heartbeat),
  });
  let owned = [];
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    owned = (payload.memberAssignment[options.topic] ?? []).map((partition) => `${options.topic}:${partition}`);
    say('assigned', ...owned);
  });
  consumer.on(consumer.events.REBALANCING, () => say('revoked', ...owned.splice(0)));
  consumer.on(consumer.events.CRASH, ({ payload }) => say('failed', JSON.stringify(`${payload.error}`)));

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
      brokers: [process.argv[2]],
      clientId: name,
      // The default of one second is too short for a busy machine.
      connectionTimeout: 30000,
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

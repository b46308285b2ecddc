package main

import (
	"time"

	"github.com/IBM/sarama"
)

func saramaConfig(t *task) *sarama.Config {
	config := sarama.NewConfig()
	config.ClientID = t.name
	// Sarama takes the versions of its requests from this setting.
	if t.options["version"] == "newest" {
		config.Version = sarama.MaxVersion
	}
	return config
}

func saramaProduce(t *task) error {
	config := saramaConfig(t)
	config.Producer.Return.Successes = true
	config.Producer.Idempotent = true
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Net.MaxOpenRequests = 1
	// The default of three, within a third of a second, outlasts no failover.
	config.Producer.Retry.Max = 200
	producer, err := sarama.NewSyncProducer(t.bootstrap, config)
	if err != nil {
		return err
	}
	defer producer.Close()
	return produce(t, func(key, value []byte) *sarama.ProducerMessage {
		return &sarama.ProducerMessage{
			Topic: t.options["topic"], Key: sarama.ByteEncoder(key), Value: sarama.ByteEncoder(value),
		}
	}, producer.SendMessages)
}

func saramaConsume(t *task) error {
	config := saramaConfig(t)
	config.Consumer.Return.Errors = true
	config.Consumer.Retry.Backoff = 200 * time.Millisecond
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Enable = false
	config.Consumer.Group.Heartbeat.Interval = t.duration("heartbeat")
	config.Consumer.Group.Session.Timeout = t.duration("session")
	group, err := sarama.NewConsumerGroup(t.bootstrap, t.options["group"], config)
	if err != nil {
		return err
	}
	go func() {
		for err := range group.Errors() {
			if !t.survives(err) {
				t.sayFailed(err)
			}
		}
	}()
	// Each call lasts for one generation.
	for t.ctx.Err() == nil {
		if err := group.Consume(t.ctx, []string{t.options["topic"]}, saramaMember{t}); err != nil && t.ctx.Err() == nil && !t.survives(err) {
			return err
		}
	}
	t.say("closing")
	return group.Close()
}

type saramaMember struct{ *task }

func (m saramaMember) Setup(session sarama.ConsumerGroupSession) error {
	m.sayPartitions("assigned", session.Claims())
	return nil
}

func (m saramaMember) Cleanup(session sarama.ConsumerGroupSession) error {
	m.sayPartitions("revoked", session.Claims())
	return nil
}

func (m saramaMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		m.sayRecord(message.Topic, message.Partition, message.Offset, message.Key, message.Value)
		session.MarkMessage(message, "")
		if len(claim.Messages()) == 0 {
			// A failure comes through the group's channel of errors.
			session.Commit()
			m.sayCommitted(message.Topic, message.Partition, message.Offset+1)
		}
	}
	return nil
}

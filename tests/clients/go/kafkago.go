package main

import (
	"context"
	"errors"
	"log"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
)

// The default of five seconds is too short for a busy machine.
const kafkaGoTimeout = time.Minute

func kafkaGoProduce(t *task) error {
	// The default transport would keep its connections and its metadata across a restart of the broker.
	transport := &kafka.Transport{ClientID: t.name, DialTimeout: kafkaGoTimeout, MetadataTTL: time.Second}
	defer transport.CloseIdleConnections()
	writer := &kafka.Writer{
		Addr:         kafka.TCP(t.bootstrap...),
		Topic:        t.options["topic"],
		Transport:    transport,
		Balancer:     &kafka.Hash{},
		RequiredAcks: kafka.RequireAll,
		BatchTimeout: 10 * time.Millisecond,
		WriteTimeout: kafkaGoTimeout,
		MaxAttempts:  60,
	}
	record := func(key, value []byte) kafka.Message { return kafka.Message{Key: key, Value: value} }
	send := func(messages []kafka.Message) error { return writer.WriteMessages(context.Background(), messages...) }
	return errors.Join(produce(t, record, send), writer.Close())
}

// A Reader with a GroupID is built from the same parts, but does not tell what it was assigned.
func kafkaGoConsume(t *task) error {
	dialer := &kafka.Dialer{ClientID: t.name, Timeout: kafkaGoTimeout}
	var rebalanceTimeout time.Duration
	if t.options["failover"] != "" {
		// A member that loses its coordinator may come back under a new id, and the group waits for the old one.
		rebalanceTimeout = 4 * time.Second
	}
	group, err := kafka.NewConsumerGroup(kafka.ConsumerGroupConfig{
		ID:                t.options["group"],
		Brokers:           t.bootstrap,
		Topics:            []string{t.options["topic"]},
		Dialer:            dialer,
		HeartbeatInterval: t.duration("heartbeat"),
		SessionTimeout:    t.duration("session"),
		Timeout:           kafkaGoTimeout,
		RebalanceTimeout:  rebalanceTimeout,
		JoinGroupBackoff:  200 * time.Millisecond,
		ErrorLogger:       kafka.LoggerFunc(log.Printf),
	})
	if err != nil {
		return err
	}
	defer group.Close()
	for {
		generation, err := group.Next(t.ctx)
		switch {
		case t.ctx.Err() != nil:
			t.say("closing")
			return nil
		case errors.Is(err, kafka.RebalanceInProgress):
			continue
		case err != nil && t.survives(err):
			continue
		case err != nil:
			return err
		}
		generation.Start(func(ctx context.Context) { kafkaGoGeneration(ctx, t, dialer, generation) })
	}
}

func kafkaGoGeneration(ctx context.Context, t *task, dialer *kafka.Dialer, generation *kafka.Generation) {
	topic := t.options["topic"]
	owned := map[string][]int32{}
	for _, assignment := range generation.Assignments[topic] {
		owned[topic] = append(owned[topic], int32(assignment.ID))
	}
	t.sayPartitions("assigned", owned)
	var readers sync.WaitGroup
	for _, assignment := range generation.Assignments[topic] {
		readers.Go(func() {
			reader := kafka.NewReader(kafka.ReaderConfig{
				Brokers: t.bootstrap, Topic: topic, Partition: assignment.ID, Dialer: dialer,
				// Closing a reader waits for its fetch.
				MaxWait: time.Second, ErrorLogger: kafka.LoggerFunc(log.Printf),
			})
			defer reader.Close()
			if err := kafkaGoRead(ctx, t, reader, assignment.Offset, generation); ctx.Err() == nil {
				t.sayFailed(err)
			}
		})
	}
	// Returning would end the generation, also for a member with no partition.
	<-ctx.Done()
	readers.Wait()
	t.sayPartitions("revoked", owned)
}

func kafkaGoRead(ctx context.Context, t *task, reader *kafka.Reader, offset int64, generation *kafka.Generation) error {
	if err := reader.SetOffset(offset); err != nil {
		return err
	}
	for {
		message, err := reader.ReadMessage(ctx)
		if err != nil {
			return err
		}
		t.sayRecord(message.Topic, int32(message.Partition), message.Offset, message.Key, message.Value)
		if next := message.Offset + 1; next == message.HighWaterMark {
			if err := generation.CommitOffsets(map[string]map[int]int64{message.Topic: {message.Partition: next}}); err == nil {
				t.sayCommitted(message.Topic, int32(message.Partition), next)
			} else if !t.survives(err) {
				return err
			}
		}
	}
}

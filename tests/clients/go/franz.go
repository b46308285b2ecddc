package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

func franzOptions(t *task, options ...kgo.Opt) []kgo.Opt {
	return append(options,
		kgo.SeedBrokers(t.bootstrap...),
		kgo.ClientID(t.name),
		kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(500*time.Millisecond),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	)
}

func franzMemberOptions(t *task, options ...kgo.Opt) []kgo.Opt {
	options = append(options,
		kgo.ConsumerGroup(t.options["group"]),
		kgo.DisableAutoCommit(),
		kgo.HeartbeatInterval(t.duration("heartbeat")),
		kgo.SessionTimeout(t.duration("session")),
	)
	if t.options["protocol"] == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	if t.options["isolation"] == "read_committed" {
		options = append(options, kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	}
	return franzOptions(t, options...)
}

func franzProduce(t *task) error {
	client, err := kgo.NewClient(franzOptions(t)...)
	if err != nil {
		return err
	}
	defer client.Close()
	record := func(key, value []byte) *kgo.Record {
		return &kgo.Record{Topic: t.options["topic"], Key: key, Value: value}
	}
	return produce(t, record, func(records []*kgo.Record) error {
		return client.ProduceSync(context.Background(), records...).FirstErr()
	})
}

func franzConsume(t *task) error {
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			t.sayPartitions(event, partitions)
		}
	}
	client, err := kgo.NewClient(franzMemberOptions(t,
		kgo.ConsumeTopics(t.options["topic"]),
		kgo.OnPartitionsAssigned(report("assigned")),
		kgo.OnPartitionsRevoked(report("revoked")),
		kgo.OnPartitionsLost(report("revoked")),
	)...)
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(t.ctx)
		if t.ctx.Err() != nil {
			t.say("closing")
			return client.LeaveGroupContext(context.Background())
		}
		if err := fetches.Err(); err != nil && !t.survives(err) {
			return err
		}
		records := fetches.Records()
		for _, record := range records {
			t.sayRecord(record.Topic, record.Partition, record.Offset, record.Key, record.Value)
		}
		if err := client.CommitRecords(context.Background(), records...); err != nil {
			if t.survives(err) {
				continue
			}
			return err
		}
		fetches.EachPartition(func(fetched kgo.FetchTopicPartition) {
			if count := len(fetched.Records); count > 0 {
				t.sayCommitted(fetched.Topic, fetched.Partition, fetched.Records[count-1].Offset+1)
			}
		})
	}
}

func franzCopy(t *task) error {
	session, err := kgo.NewGroupTransactSession(franzMemberOptions(t,
		kgo.TransactionalID(t.options["id"]),
		kgo.TransactionTimeout(t.duration("timeout")),
	)...)
	if err != nil {
		return err
	}
	defer session.Close()
	if _, _, err := session.Client().ProducerID(t.ctx); err != nil {
		return err
	}
	t.say("ready")
	for step := <-t.steps; step != "stop"; step = <-t.steps {
		if step != "commit" && step != "abort" {
			if err := franzCopyBatch(t, session, step); err != nil {
				return err
			}
			t.say("open")
			continue
		}
		switch committed, err := session.End(t.ctx, step == "commit"); {
		case errors.Is(err, kerr.ProducerFenced), errors.Is(err, kerr.InvalidProducerEpoch):
			t.say("fenced")
			return nil
		case err != nil:
			return err
		case committed:
			t.say("did-commit")
		default:
			t.say("did-abort")
		}
	}
	return nil
}

func franzCopyBatch(t *task, session *kgo.GroupTransactSession, label string) error {
	session.Client().AddConsumeTopics(t.options["topic"])
	if err := session.Begin(); err != nil {
		return err
	}
	var copies []*kgo.Record
	for len(copies) < t.number("batch") {
		fetches := session.PollFetches(t.ctx)
		if err := fetches.Err(); err != nil && !t.survives(err) {
			return err
		}
		for _, record := range fetches.Records() {
			value := fmt.Appendf(nil, "%s@%s", record.Value, label)
			copies = append(copies, &kgo.Record{Topic: t.options["into"], Key: record.Key, Value: value})
		}
	}
	return session.ProduceSync(t.ctx, copies...).FirstErr()
}

package main

import (
	"context"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func franzClient(t *task, options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(options,
		kgo.SeedBrokers(t.bootstrap...),
		kgo.ClientID(t.name),
		kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(500*time.Millisecond),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	)...)
}

func franzProduce(t *task) error {
	client, err := franzClient(t)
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
	options := []kgo.Opt{
		kgo.ConsumerGroup(t.options["group"]),
		kgo.ConsumeTopics(t.options["topic"]),
		kgo.DisableAutoCommit(),
		kgo.HeartbeatInterval(t.duration("heartbeat")),
		kgo.SessionTimeout(t.duration("session")),
		kgo.OnPartitionsAssigned(report("assigned")),
		kgo.OnPartitionsRevoked(report("revoked")),
		kgo.OnPartitionsLost(report("revoked")),
	}
	if t.options["protocol"] == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	client, err := franzClient(t, options...)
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

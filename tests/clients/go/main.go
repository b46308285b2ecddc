// Three Go clients behind the line protocol of ../matrix/program.py: client LIBRARY BOOTSTRAP.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"time"
)

type library struct {
	module  string
	produce func(*task) error
	consume func(*task) error
	copy    func(*task) error
}

var libraries = map[string]library{
	"franz-go": {"github.com/twmb/franz-go", franzProduce, franzConsume, franzCopy},
	"sarama":   {"github.com/IBM/sarama", saramaProduce, saramaConsume, nil},
	"kafka-go": {"github.com/segmentio/kafka-go", kafkaGoProduce, kafkaGoConsume, nil},
}

// A task is one producer or one member of a group.
type task struct {
	bootstrap []string
	name      string
	options   map[string]string
	// Ends when it is told to leave.
	ctx context.Context
	// What a copier is told to do.
	steps chan string
}

func (t *task) say(format string, values ...any) {
	fmt.Println(t.name, fmt.Sprintf(format, values...))
}

func (t *task) sayPartitions(event string, partitions map[string][]int32) {
	for topic, numbers := range partitions {
		for _, number := range numbers {
			event += fmt.Sprintf(" %s:%d", topic, number)
		}
	}
	t.say("%s", event)
}

func (t *task) sayRecord(topic string, partition int32, offset int64, key, value []byte) {
	t.say("record %s:%d %d %s %s", topic, partition, offset, key, value)
}

func (t *task) sayCommitted(topic string, partition int32, offset int64) {
	t.say("committed %s:%d %d", topic, partition, offset)
}

func (t *task) sayFailed(err error) {
	t.say("failed %q", err)
}

func (t *task) number(option string) int {
	number, err := strconv.Atoi(t.options[option])
	if err != nil {
		log.Fatalf("%s: option %s: %v", t.name, option, err)
	}
	return number
}

func (t *task) duration(option string) time.Duration {
	return time.Duration(t.number(option)) * time.Millisecond
}

// Passes each batch to send, which returns once it is acknowledged.
func produce[R any](t *task, record func(key, value []byte) R, send func([]R) error) error {
	_, isOneBatch := t.options["to"]
	for next := t.number("from"); t.ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		var end int
		if isOneBatch {
			end = t.number("to")
		} else {
			end = next + t.number("batch")
		}
		var batch []R
		for ; next < end; next++ {
			batch = append(batch, record(fmt.Appendf(nil, "key-%d", next%50), fmt.Append(nil, next)))
		}
		if err := send(batch); err != nil {
			return err
		}
		t.say("acknowledged %d", end)
		if isOneBatch {
			break
		}
	}
	return nil
}

// Whether to go on after an error that the library leaves to its user.
func (t *task) survives(err error) bool {
	log.Printf("%s: %v", t.name, err)
	return t.options["failover"] != ""
}

func (t *task) run(work func(*task) error) {
	if err := work(t); err != nil {
		t.sayFailed(err)
	} else {
		t.say("done")
	}
}

func version(module string) string {
	info, _ := debug.ReadBuildInfo()
	for _, dependency := range info.Deps {
		if dependency.Path == module {
			return strings.TrimPrefix(dependency.Version, "v")
		}
	}
	log.Fatalf("%q is not linked in", module)
	return ""
}

func main() {
	library := libraries[os.Args[1]]
	fmt.Println(version(library.module))
	members := map[string]context.CancelFunc{}
	copiers := map[string]chan string{}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		words := strings.Fields(input.Text())
		t := &task{bootstrap: strings.Split(os.Args[2], ","), name: words[1], options: map[string]string{}, ctx: context.Background()}
		for _, word := range words[2:] {
			key, value, _ := strings.Cut(word, "=")
			t.options[key] = value
		}
		switch words[0] {
		case "produce":
			t.ctx, members[t.name] = context.WithCancel(t.ctx)
			go t.run(library.produce)
		case "join":
			t.ctx, members[t.name] = context.WithCancel(t.ctx)
			go t.run(library.consume)
		case "copy":
			t.steps = make(chan string, 1)
			copiers[t.name] = t.steps
			go t.run(library.copy)
		case "step":
			copiers[t.name] <- words[2]
		case "leave":
			members[t.name]()
		default:
			log.Fatalf("unknown command %q", words[0])
		}
	}
}

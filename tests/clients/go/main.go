// Three Go clients behind the line protocol of ../matrix/program.py: client LIBRARY BOOTSTRAP.
package main

import (
	"bufio"
	"context"
	"fmt"
	"iter"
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
}

var libraries = map[string]library{
	"franz-go": {"github.com/twmb/franz-go", franzProduce, franzConsume},
	"sarama":   {"github.com/IBM/sarama", saramaProduce, saramaConsume},
	"kafka-go": {"github.com/segmentio/kafka-go", kafkaGoProduce, kafkaGoConsume},
}

// A task is one producer or one member of a group.
type task struct {
	bootstrap string
	name      string
	options   map[string]string
	// Ends when the member is told to leave.
	ctx context.Context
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

func (t *task) records() iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for n := t.number("from"); n < t.number("to"); n++ {
			if !yield(fmt.Appendf(nil, "key-%d", n%50), fmt.Append(nil, n)) {
				return
			}
		}
	}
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
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		words := strings.Fields(input.Text())
		t := &task{bootstrap: os.Args[2], name: words[1], options: map[string]string{}, ctx: context.Background()}
		for _, word := range words[2:] {
			key, value, _ := strings.Cut(word, "=")
			t.options[key] = value
		}
		switch words[0] {
		case "produce":
			go t.run(library.produce)
		case "join":
			t.ctx, members[t.name] = context.WithCancel(t.ctx)
			go t.run(library.consume)
		case "leave":
			members[t.name]()
		default:
			log.Fatalf("unknown command %q", words[0])
		}
	}
}

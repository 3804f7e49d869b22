package natsserver_test

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
)

// newChurn keeps streams of every kind adding and removing their small blocks.
func newChurn(client *natsclient.Client) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		return client.Use(ctx, func(conn *natsclient.Conn) error {
			failed := make(chan error)
			for _, cfg := range []jetstream.StreamConfig{
				{Name: "limit"},
				{Name: "age", MaxAge: 100 * time.Millisecond},
				{Name: "bucket", MaxMsgsPerSubject: 1},
				{Name: "queue", Retention: jetstream.WorkQueuePolicy},
				{Name: "interest", Retention: jetstream.InterestPolicy},
			} {
				cfg.Subjects, cfg.MaxBytes = []string{cfg.Name + ".*"}, 120000
				go func() { failed <- churn(ctx, conn.JetStream, cfg) }()
			}
			return <-failed
		})
	})
}

func churn(ctx context.Context, js jetstream.JetStream, cfg jetstream.StreamConfig) error {
	stream, err := js.CreateOrUpdateStream(ctx, cfg)
	if err != nil {
		return err
	}
	consumer, err := stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{Durable: "c"})
	if err == nil {
		_, err = consumer.Consume(func(m jetstream.Msg) { _ = m.Ack() })
	}
	fmt.Println("churning")
	for i := 0; err == nil; i++ {
		_, err = js.Publish(ctx, fmt.Sprint(cfg.Name, ".", i%7), make([]byte, i*7919%20000))
	}
	return err
}

func TestAKillAloneIsNoLoss(t *testing.T) {
	t.Parallel()
	kills := 4
	if os.Getenv("KEELSON_SOAK") == "1" {
		kills = 80
	}
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	for range kills {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "--nats.store-dir", dir)
		cmd.Env = append(os.Environ(), "NATSSERVER_TEST_CHURN=1")
		stdout, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		started := bufio.NewScanner(stdout).Scan()
		time.Sleep(time.Duration(random.Int64N(int64(300 * time.Millisecond))))
		must(t, cmd.Process.Kill())
		if err := cmd.Wait(); !started {
			t.Fatal("it did not start:", err)
		}
	}
	if loss := start(t, sample{t: t, dir: dir}.config()).loss(); loss != "" {
		blocks, _ := filepath.Glob(filepath.Join(dir, "jetstream", "*", "streams", "*", "msgs", "*"))
		t.Error(loss, blocks)
	}
}

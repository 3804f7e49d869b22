package debounce_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/debounce"
	"github.com/keelson/keelson/probes"
)

func firstLetter(word string) byte { return word[0] }

// play runs a script: "." waits 60 ms, "!" is a command, and any other word is a payload,
// which is dropped before debounce if it ends in "x". It gives word@milliseconds for each
// event that comes out, in brackets if debounce dropped it.
func play(t *testing.T, config debounce.Config, script string) string {
	ctx, stop := context.WithCancel(t.Context())
	source := chain.SourceFunc[string](func(ctx context.Context, feed *chain.Feed[string]) (err error) {
		defer stop()
		for word := range strings.FieldsSeq(script) {
			switch word {
			case ".":
				time.Sleep(60 * time.Millisecond)
			case "!":
				feed.Raise("!")
			default:
				if err := feed.Emit(ctx, word); err != nil {
					t.Error(err)
				}
			}
		}
		return nil
	})
	filter := chain.Plugin[string]{Name: "filter", Handle: func(e chain.Event[string], link *chain.Link[string]) {
		if !strings.HasSuffix(e.Payload, "x") {
			link.Next(e)
		}
	}}
	var out []string
	began := time.Now()
	record := chain.Plugin[string]{Name: "record", Handle: func(e chain.Event[string], _ *chain.Link[string]) {
		format := "%s%s@%d"
		if e.DroppedBy == "debounce" {
			format = "(%s%s@%d)"
		}
		out = append(out, fmt.Sprintf(format, e.Command, e.Payload, time.Since(began).Milliseconds()))
	}}
	plugin, err := debounce.New(config, firstLetter)
	if err != nil {
		t.Fatal(err)
	}
	c, err := chain.New("chain", chain.Config{}, probes.NewRegistry(), source, filter, plugin, record)
	if err != nil {
		t.Fatal(err)
	}
	if err := c.Run(ctx, func() {}); err != nil {
		t.Fatal(err)
	}
	return strings.Join(out, " ")
}

func TestBursts(t *testing.T) {
	for _, test := range []struct {
		name         string
		config       debounce.Config
		script, want string
	}{
		{name: "a lone event passes at once, and once", script: "a1 . . a2 . .", want: "a1@0 a2@120"},
		{name: "the first and the last pass", script: "a1 . a2 . a3 . a4 . .", want: "a1@0 (a2@120) (a3@180) a4@280"},
		{name: "keys are apart", script: "a1 a2 . b1 b2 . .", want: "a1@0 b1@60 a2@100 b2@160"},
		{name: "nothing crosses a command", script: "a1 a2 ! a3 . .", want: "a1@0 a2@0 !@0 a3@0"},
		{name: "a stop hands on what is held", script: "a1 a2 a3", want: "a1@0 (a2@0) a3@0"},
		{name: "a dropped event supersedes nothing and keeps its place", script: "a1 a2 a3x b1x . .", want: "a1@0 b1x@0 a2@100 a3x@100"},
		{
			name: "an endless burst is not held for ever", config: debounce.Config{MaxWait: 150 * time.Millisecond},
			script: "a1 . a2 . a3 . a4 . a5 . .", want: "a1@0 (a2@120) (a3@180) a4@180 a5@340",
		},
		{
			name: "beyond the limit the stalest burst ends", config: debounce.Config{Limit: 2},
			script: "a1 a2 b1 b2 c1 . .", want: "a1@0 b1@0 c1@0 a2@0 b2@100",
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if got := play(t, test.config, test.script); got != test.want {
					t.Errorf("got  %s\nwant %s", got, test.want)
				}
			})
		})
	}
}

func TestANegativeSettingIsRefused(t *testing.T) {
	if _, err := debounce.New(debounce.Config{Quiet: -time.Second}, firstLetter); err == nil || !strings.Contains(err.Error(), "quiet (-1s)") {
		t.Errorf("the error is %v", err)
	}
}

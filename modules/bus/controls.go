package bus

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// The names of the bus's controls.
const (
	controlList      = "dead-letters"
	controlReplay    = "replay-dead-letter"
	controlReplayAll = "replay-dead-letters"
	controlDrop      = "drop-dead-letter"
	controlDropAll   = "drop-dead-letters"
	controlPause     = "pause-subscription"
	controlResume    = "resume-subscription"
)

// These keep a list small and quick, however many letters there are.
const (
	lettersPerPage = 20
	maxShownData   = 2048
	maxSearchTime  = 850 * time.Millisecond
)

// addControls offers operators the dead letters and the pause.
func (b *Bus) addControls(health *probes.Registry) error {
	name := []probes.Param{{Name: "subscription"}}
	nameAndNumber := []probes.Param{{Name: "subscription"}, {Name: "number"}}
	var errs []error
	for _, control := range []probes.Control{
		{
			Name: controlList, Label: "Dead letters", Help: "list dead letters, oldest first; * is every subscription", Run: b.listLetters,
			Params: []probes.Param{{Name: "subscription", Optional: true}, {Name: "search", Optional: true}, {Name: "from", Optional: true}},
		},
		{
			Name: controlReplay, Label: "Replay a letter", Help: "give one dead letter to its handler again",
			Params: nameAndNumber, Run: b.forOneLetter("replayed", b.replayAnywhere),
		},
		{
			Name: controlReplayAll, Label: "Replay all letters", Help: "give each dead letter of a subscription to its handler again",
			Params: name, Run: b.forEachLetter("replayed", b.replayAnywhere), Confirm: "Run the handler again for every dead letter of this subscription?",
		},
		{
			Name: controlDrop, Label: "Drop a letter", Help: "delete one dead letter without handling it",
			Params: nameAndNumber, Run: b.forOneLetter("dropped", b.DropDeadLetter), Confirm: "Delete this dead letter for good?",
		},
		{
			Name: controlDropAll, Label: "Drop all letters", Help: "delete every dead letter of a subscription without handling it",
			Params: name, Run: b.forEachLetter("dropped", b.DropDeadLetter), Confirm: "Delete every dead letter of this subscription for good?",
		},
		{
			Name: controlPause, Label: "Pause subscription", Help: "stop a durable subscription on every replica; its messages wait in the stream",
			Params: name, Run: forSubscription("paused", b.Pause),
		},
		{
			Name: controlResume, Label: "Resume subscription", Help: "let a paused subscription go on",
			Params: name, Run: forSubscription("resumed", b.Resume),
		},
	} {
		errs = append(errs, health.Control(control))
	}
	return errors.Join(errs...)
}

type controlFunc = func(context.Context, probes.Call) (probes.Answer, error)

func forSubscription(done string, do func(context.Context, string) error) controlFunc {
	return func(ctx context.Context, call probes.Call) (probes.Answer, error) {
		if err := do(ctx, call.Args[0]); err != nil {
			return probes.Answer{}, err
		}
		return probes.Answer{Message: done + " " + call.Args[0] + " on every replica"}, nil
	}
}

func parseLetterNumber(text string) (uint64, error) {
	number, err := strconv.ParseUint(text, 10, 64)
	if err != nil || number == 0 {
		return 0, fmt.Errorf("%w: %.40q is not the number of a dead letter", probes.ErrBadArgument, text)
	}
	return number, nil
}

func (b *Bus) forOneLetter(done string, do func(context.Context, DeadLetter) error) controlFunc {
	return func(ctx context.Context, call probes.Call) (probes.Answer, error) {
		name := call.Args[0]
		number, err := parseLetterNumber(call.Args[1])
		if err != nil {
			return probes.Answer{}, err
		}
		letter, err := b.storedLetter(ctx, number)
		if errors.Is(err, errLetterGone) || err == nil && letter.Subscription != name {
			err = withName(name, fmt.Errorf("it has no dead letter %d: %w", number, lifecycle.ErrNotFound))
		}
		if err == nil {
			err = do(ctx, letter)
		}
		if err != nil {
			return probes.Answer{}, err
		}
		return probes.Answer{Message: fmt.Sprintf("%s dead letter %d of %s", done, number, name), Actions: b.listAction(name)}, nil
	}
}

// forEachLetter goes on past a letter that fails, and stops if the subscription or the broker does.
func (b *Bus) forEachLetter(done string, do func(context.Context, DeadLetter) error) controlFunc {
	return func(ctx context.Context, call probes.Call) (probes.Answer, error) {
		name := call.Args[0]
		if name == "" { // to DeadLetters, that would mean all of them
			return probes.Answer{}, fmt.Errorf("%w: name a subscription", probes.ErrBadArgument)
		}
		// Letters that are stored from now on have not been seen by the operator, and are left.
		var counts map[string]int64
		err := b.withStore(ctx, func(s Store) (err error) {
			counts, err = s.CountDeadLetters(ctx)
			return err
		})
		if err != nil {
			return probes.Answer{}, err
		}
		total := counts[name]
		if total == 0 && b.table.find(name) == nil { // a mistyped name must not look like finished work
			return probes.Answer{}, withName(name, fmt.Errorf("it has no dead letters, and this replica has no such subscription: %w", lifecycle.ErrNotFound))
		}
		var succeeded, failed, taken int64
		var lastFailure error
		summary := func() string {
			text := fmt.Sprintf("%s %s of %s", done, humanize.Comma(succeeded), describeLetters(total))
			if failed > 0 {
				text += fmt.Sprintf("; %s failed and stay", humanize.Comma(failed))
			}
			if taken > 0 {
				text += fmt.Sprintf("; someone else took %s", humanize.Comma(taken))
			}
			return text
		}
		for letter, err := range b.DeadLetters(ctx, name) {
			if err == nil && succeeded+failed+taken == total {
				break
			}
			listed := err == nil
			if listed {
				err = do(ctx, letter)
			}
			switch {
			case err == nil:
				succeeded++
			case errors.Is(err, errLetterGone), errors.Is(err, errBeingReplayed):
				taken++
			case !listed, ctx.Err() != nil, errors.Is(err, errNoSubscription), errors.Is(err, lifecycle.ErrUnavailable):
				return probes.Answer{}, fmt.Errorf("%s, and then stopped: %w", summary(), err)
			default:
				failed++
				lastFailure = err
			}
			call.Progress(summary())
		}
		if failed > 0 {
			return probes.Answer{}, fmt.Errorf("%s; the last: %w", summary(), lastFailure)
		}
		return probes.Answer{Message: summary()}, nil
	}
}

// listAction offers the rest of a subscription's letters, if it has any.
func (b *Bus) listAction(name string) []probes.Action {
	if b.letters.of(name) == 0 {
		return nil
	}
	return []probes.Action{{Control: controlList, Args: []string{name}}}
}

// listLetters answers with one page. A search reads every letter from the broker, so it stops
// after a short time and offers to go on from there.
func (b *Bus) listLetters(ctx context.Context, call probes.Call) (answer probes.Answer, err error) {
	name, search, from := call.Args[0], call.Args[1], uint64(1)
	if name == "*" {
		name = ""
	}
	if call.Args[2] != "" {
		from, err = parseLetterNumber(call.Args[2])
		if err != nil {
			return answer, err
		}
	}
	filter, began := probes.NewFilter(search), time.Now()
	var read int64
	for letter, err := range b.deadLettersFrom(ctx, name, from) {
		if err != nil {
			return probes.Answer{}, err
		}
		if len(answer.Items) == lettersPerPage || read > 0 && time.Since(began) > maxSearchTime {
			next := []string{cmp.Or(name, "*"), search, strconv.FormatUint(letter.Number, 10)}
			answer.Actions = append(answer.Actions, probes.Action{Control: controlList, Args: next, Label: "More"})
			break
		}
		read++
		if filter.Matches(letter.Subject, letter.ID, letter.Cause, string(letter.Data)) {
			answer.Items = append(answer.Items, letter.item())
		}
	}

	var stored int64
	for owner, n := range b.letters.snapshot() {
		if name == "" || owner == name {
			stored += n
		}
	}
	answer.Message = fmt.Sprintf("showing %d of %s", len(answer.Items), describeLetters(max(stored, read)))
	if search != "" {
		answer.Message += fmt.Sprintf(", after searching %s", humanize.Comma(read))
	}
	if name != "" && read > 0 {
		answer.Actions = append(answer.Actions, probes.Action{Control: controlReplayAll, Args: []string{name}}, probes.Action{Control: controlDropAll, Args: []string{name}})
	}
	return answer, nil
}

func (l DeadLetter) item() probes.Item {
	args := []string{l.Subscription, strconv.FormatUint(l.Number, 10)}
	fields := []probes.Field{
		{Name: "number", Value: args[1]},
		{Name: "subscription", Value: l.Subscription},
		{Name: "subject", Value: l.Subject},
		{Name: "time", Value: l.Time.UTC().Format(time.RFC3339)},
		{Name: "cause", Value: l.Cause},
	}
	if l.ID != "" {
		fields = append(fields, probes.Field{Name: "id", Value: l.ID})
	}
	return probes.Item{
		Fields:  append(fields, dataField(l.Data)),
		Actions: []probes.Action{{Control: controlReplay, Args: args, Label: "Replay"}, {Control: controlDrop, Args: args, Label: "Drop"}},
	}
}

func dataField(data []byte) probes.Field {
	shown := data[:min(len(data), maxShownData)]
	field := probes.Field{Name: "data", Value: strings.ToValidUTF8(string(shown), "")} // the cut may split a character
	if !utf8.Valid(data) {
		field = probes.Field{Name: "data in base64", Value: base64.StdEncoding.EncodeToString(shown)}
	}
	if len(shown) < len(data) {
		field.Value += "… (" + humanize.IBytes(uint64(len(data))) + " in all)"
	}
	return field
}

package kernel_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

var (
	inWorkers = lifecycle.InPhase(lifecycle.Workers)
	inIngress = lifecycle.InPhase(lifecycle.Ingress)
)

func TestAChangeRestartsItsReadersInStartOrderAndNothingElse(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		other := kernel.Service("other", fx.Annotate(func(live *config.Live[shopConfig]) lifecycle.Service {
			return r.service("other", live, comesUp)
		}, fx.ParamTags(`name:"other"`)))
		r.start(r.reader("a", comesUp, inIngress), r.reader("b", comesUp), r.reader("part", comesUp, lifecycle.PartOf("b")),
			kernel.NamedConfig("other", shopConfig{}), other)
		r.edit("app.yaml", "shop: {word: two}\n")
		r.expectStarts("b:two part:two a:two")
		r.expectHealth("")
		status := r.reloader.Status()
		expect(t, fmt.Sprint(status.Changes, status.Restarted, status.Started, status.Finished), `[shop.word: "one" -> "two"] [b part a] 1 1`)
		expect(t, r.live.Current().Word, "two")
		expect(t, testing.AllocsPerRun(10, func() { r.live.Current() }), 0)
	})
}

func TestAnInvalidEmptyOrHalfWrittenFileRestartsNothing(t *testing.T) {
	const whole = "shop:\n  word: one\n  size: 100\n"
	for text, reason := range map[string]string{
		"shop: {word: [two":       "did not find expected",
		"shop: {wrod: two}":       "unknown key shop.wrod",
		"shop: {size: -1}":        "size must not be negative",
		"stop: {drain-delay: 1h}": "must be shorter than stop.timeout",
		"":                        "app.yaml is empty",
		whole[:len(whole)-2]:      "looks half written",
	} {
		reloadTest(t, func(t *testing.T, r *reloadRig) {
			r.write("app.yaml", whole)
			r.start(r.reader("a", comesUp))
			r.edit("app.yaml", text)
			r.pass(time.Hour)
			expectError(t, r.reloader.Reload(t.Context()), reason)
			r.expectStarts("")
			r.expectHealth(reason)
			expect(t, strings.Count(r.log(), reason), 1)
			expect(t, r.live.Current().Size, 100)

			r.edit("app.yaml", whole)
			r.expectStarts("")
			r.expectHealth("")
		})
	}
}

func TestAFileIsLeftAloneWhileItIsBeingWritten(t *testing.T) {
	reloadTest(t, func(_ *testing.T, r *reloadRig) {
		r.start(r.reader("a", comesUp))
		text := "shop:\n"
		for _, line := range []string{"  size: 1\n", "  # a\n", "  # b\n", "  # c\n", "  word: two\n"} {
			text += line
			r.write("app.yaml", text)
			r.pass(400 * time.Millisecond)
		}
		r.pass(2 * time.Second)
		r.expectStarts("a:two")
	})
}

// mount lays files out as Kubernetes does for a volume, and swaps them all in one step.
func (r *reloadRig) mount(version string) error {
	at := func(name string) string { return filepath.Join(r.dir, name) }
	old, _ := os.Readlink(at("..data"))
	err := errors.Join(
		os.Mkdir(at(".."+version), 0o700),
		os.WriteFile(at(".."+version+"/app.yaml"), []byte("shop: {word: '"+version+"', password-file: password}\n"), 0o600),
		os.WriteFile(at(".."+version+"/password"), []byte(version), 0o600),
		os.Symlink(".."+version, at("..data_tmp")),
		os.Rename(at("..data_tmp"), at("..data")),
	)
	if old != "" {
		return errors.Join(err, os.RemoveAll(at(old)))
	}
	return errors.Join(err, os.Remove(at("app.yaml")), os.Symlink("..data/app.yaml", at("app.yaml")), os.Symlink("..data/password", at("password")))
}

func TestEachSwapOfAKubernetesVolumeIsSeen(t *testing.T) {
	reloadTest(t, func(_ *testing.T, r *reloadRig) {
		r.must(r.mount("1"))
		r.start(r.reader("a", comesUp))
		for _, version := range []string{"2", "3"} {
			r.must(r.mount(version))
			r.pass(2 * time.Second)
		}
		r.expectStarts("a:22 a:33")
	})
}

// duringRead calls a function when it is decoded, which is after the configuration file has
// been read and before the secret's file is.
type duringRead struct{}

var duringReadHook atomic.Pointer[func()]

func (*duringRead) UnmarshalText([]byte) error {
	if hook := duringReadHook.Swap(nil); hook != nil {
		(*hook)()
	}
	return nil
}

func TestFilesOfTwoVersionsAreNeverMixed(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.must(r.mount("1"))
		r.start(r.reader("a", comesUp), kernel.Config("hook", struct{ V duringRead }{}), kernel.Default("hook.v", "x"))
		r.must(r.mount("2"))
		duringReadHook.Store(new(func() { r.must(r.mount("3")) }))
		r.must(r.reloader.Reload(t.Context()))
		r.expectStarts("a:33")
	})
}

func TestAChangeThatChangesNoValueRestartsNothing(t *testing.T) {
	reloadTest(t, func(_ *testing.T, r *reloadRig) {
		r.start(r.reader("a", comesUp), kernel.Set("shop.size", 5))
		r.edit("app.yaml", "# a comment\nshop.word: 'one'\n")
		r.edit("app.yaml", "shop: {word: one, size: 6}\n")
		r.expectStarts("")
		r.expectHealth("")
	})
}

func TestARotatedSecretRestartsItsReadersAndIsNeverShown(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.write("password", "hunter1\n")
		r.write("app.yaml", "shop: {password-file: password}\n")
		r.start(r.reader("a", comesUp))
		r.edit("password", "hunter2\n")
		r.expectStarts("a:hunter2")
		r.edit("app.yaml", "shop: {password-file: password, word: 'postgres://app:hunter3@db'}\n")
		document, _ := json.Marshal(r.controller.Probes().Document())
		shown := r.log() + string(document)
		if strings.Contains(shown, "hunter") || !strings.Contains(shown, `shop.password: "****" -> "****"`) || !strings.Contains(string(document), "****@db") {
			t.Error(shown)
		}
	})
}

func TestKeysThatCannotChangeWaitForARestartOfTheProgram(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		type hooked struct{ V int }
		type decorated struct{ V int }
		var store *config.Store
		var fixed *config.Live[decorated]
		r.start(r.reader("a", comesUp), fx.Populate(&store, &fixed),
			kernel.Config("unread", struct{ V int }{}),
			kernel.Config("decorated", decorated{}), fx.Decorate(func(c decorated) decorated { return decorated{c.V + 10} }),
			kernel.Config("hooked", hooked{}), fx.Invoke(func(lc fx.Lifecycle, live *config.Live[hooked]) {
				lc.Append(fx.StartHook(func(ctx context.Context) { live.Get(ctx) }))
			}))
		const keys = "decorated.v, hooked.v, log.format, shop.dir, unread.v"
		r.must(r.reload("{shop: {word: two, dir: /new}, unread.v: 1, hooked.v: 1, decorated.v: 1, log.format: json}"))
		r.expectStarts("a:two")
		r.expectHealth("waiting for a restart of the program: " + keys)
		expect(t, strings.Join(r.reloader.Status().NeedRestart, ", "), keys)
		expect(t, fmt.Sprint(r.live.Current().Dir, store.Text("unread.v"), store.Text("shop.word"), fixed.Current()), "0two{10}")
		expect(t, strings.Count(r.log(), "changed keys wait for a restart of the program"), 1)

		r.must(r.reload("shop: {word: two}"))
		r.expectStarts("")
		r.expectHealth("")
	})
}

func TestTheLimitsOfTheStartAndTheStopAreLive(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		var hangsAtStart atomic.Bool
		failures, stopLimits := make(chan time.Time, 10), make(chan time.Duration, 10)
		r.start(kernel.Service("a", func() lifecycle.Func {
			return func(ctx context.Context, ready func()) error {
				if hangsAtStart.Swap(false) {
					<-ctx.Done()
					failures <- time.Now()
					return nil
				}
				ready()
				<-ctx.Done()
				deadline, _ := lifecycle.StopContext(ctx).Deadline()
				stopLimits <- time.Until(deadline)
				return nil
			}
		}))
		r.must(r.reload("{start.timeout: 7s, stop: {timeout: 1h, drain-delay: 3m}}"))
		r.expectHealth("")

		hangsAtStart.Store(true)
		began := time.Now()
		_ = r.controller.Restart(t.Context(), "a") // its first try runs out of time
		expect(t, <-stopLimits > 30*time.Minute, true)
		expect(t, (<-failures).Sub(began), 7*time.Second)
		r.pass(time.Minute)

		began = time.Now()
		r.must(r.app.Stop(context.Background()))
		expect(t, time.Since(began), 3*time.Minute)
	})
}

func TestTheLogLevelIsLive(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start()
		r.must(r.reload("log.level: error"))
		expect(t, r.level.Level(), zap.ErrorLevel)
		r.must(r.reload("log.level: debug"))
		expect(t, r.level.Level(), zap.DebugLevel)
		expect(t, strings.Count(r.log(), "log.level: "), 2)

		r.level.SetLevel(zap.WarnLevel) // as an operator can
		r.must(r.reload("{log.level: debug, shop.size: 1}"))
		expect(t, r.level.Level(), zap.WarnLevel)
	})
}

func TestADerivedValueRestartsItsReaderOnlyWhenItChanges(t *testing.T) {
	reloadTest(t, func(_ *testing.T, r *reloadRig) {
		r.start(kernel.Service("a", func(live *config.Live[shopConfig]) lifecycle.Service {
			return r.service("a", config.Derive(live, func(c shopConfig) shopConfig { return shopConfig{Word: c.Word} }), comesUp)
		}))
		r.must(r.reload("shop: {word: one, size: 1}"))
		r.expectStarts("")
		r.must(r.reload("shop: {word: two, size: 1}"))
		r.expectStarts("a:two")
	})
}

func TestAChildIsRestartedAloneAndOnlyAWorkingOneCanRefuse(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		tenants := lifecycle.NewSupervisor()
		r.start(kernel.Service("tenants", func() lifecycle.Service { return tenants }))
		for name, behave := range map[string]behavior{"good": on("bad", fails), "stuck": hangs, "gone": comesUp} {
			r.must(tenants.Attach(name, r.service(name, r.live, behave)))
		}
		r.pass(time.Second)
		r.must(tenants.Detach(t.Context(), "gone"))
		r.takeStarts()
		r.must(r.reload("shop: {word: two}"))
		r.expectStarts("good:two stuck:two")
		expectError(t, r.reload("shop: {word: bad}"), "tenants/good failed on the new values")
		r.expectStarts("good:bad good:two")
	})
}

func TestTheControlAndTheTableSayWhatChangedOrWhyNot(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start(r.reader("a", comesUp))
		control := r.controller.Probes().Controls()[0]
		r.write("app.yaml", "shop: {word: two, dir: x}")
		answer, err := control.Run(t.Context(), probes.Call{})
		r.must(err)
		expect(t, fmt.Sprint(answer.Message, answer.Items[0].Fields),
			"reloaded; restarted a; waiting for a restart of the program: shop.dir[{key shop.word} {from one} {to two}]")
		var rows []string
		for _, row := range r.controller.Probes().Tables(probes.Filter{})[0].Rows {
			rows = append(rows, row.Name+" "+row.State+" "+row.Cells[1].Text)
		}
		expect(t, strings.Join(rows, ", "), "shop.dir waits for a restart x, shop.word changed two")

		r.write("app.yaml", "shop: {size: -1}")
		_, err = control.Run(t.Context(), probes.Call{})
		expectError(t, err, "size must not be negative")
	})
}

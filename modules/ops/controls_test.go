package ops_test

import (
	"context"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/probes"
)

// addPurge adds a control that destroys something, and returns how often it has run.
func addPurge(a *app) *atomic.Int32 {
	runs := new(atomic.Int32)
	must(a.t, a.controller.Probes().Control(probes.Control{
		Name: "purge", Label: "Purge", Help: "empty a queue", Confirm: "Delete its mail?",
		Params: []probes.Param{{Name: "queue"}, {Name: "age", Optional: true, Choices: []string{"old", "new"}}},
		Run: func(_ context.Context, call probes.Call) (probes.Answer, error) {
			runs.Add(1)
			call.Progress("1 of 2")
			if call.Args[0] == "broken" {
				panic("no queue")
			}
			item := probes.Item{Fields: []probes.Field{{Name: "to", Value: "two\nlines\x1b[31m"}}}
			return probes.Answer{Message: fmt.Sprintf("purged %q", call.Args), Items: []probes.Item{item}}, nil
		},
	}))
	return runs
}

func (a *app) control(name, form string, code int, texts ...string) {
	a.t.Helper()
	got, answer := a.call(http.MethodPost, "/controls/"+name, form, "Authorization", "Bearer "+token, "Content-Type", "application/x-www-form-urlencoded")
	if got != code {
		a.t.Fatalf("%s %s = %d, want %d: %s", name, form, got, code, answer)
	}
	contains(a.t, answer, texts...)
}

func TestAModulesControlIsARoute(t *testing.T) {
	a := start(t, withToken)
	runs := addPurge(a)
	for form, why := range map[string]string{
		"": "queue is missing", "queue=a&ago=old": `\"ago\" is unknown`, "queue=a&queue=b": "repeated", "queue=a&age=any": "one of old, new",
	} {
		a.control("purge", form, http.StatusBadRequest, why)
	}
	a.admin(http.MethodPost, "/controls/purge?queue=a", `{"age":"old"}`, http.StatusBadRequest, "x-www-form-urlencoded")
	a.control("nothing", "", http.StatusNotFound)
	if code, _ := a.call(http.MethodPost, "/controls/purge?queue=a", ""); code != http.StatusUnauthorized || runs.Load() != 0 {
		t.Fatalf("without the token it answers %d, and it has run %d times", code, runs.Load())
	}
	a.control("purge", "queue=a%2Fb", http.StatusOK, "{\"progress\":\"1 of 2\"}\n"+`{"message":"purged [\"a/b\" \"\"]"`)
	a.control("purge", "queue=broken", http.StatusOK, `{"error":"panic: no queue`)
}

func TestAControlIsACommandThatAsksBeforeItDestroys(t *testing.T) {
	a := start(t, withToken, service("db", idle()))
	runs, listen := addPurge(a), a.service("ops").Address
	const control = "control --ops.admin-token " + token
	command(t, listen, "control", 2, "set ops.admin-token")
	command(t, listen, "control --ops.admin-token wrong", 1, "another ops.admin-token")
	command(t, listen, control, 0, "restart SERVICE", "log-level [LEVEL]", "purge QUEUE [AGE]", "empty a queue")
	command(t, listen, control+" purge", 2, "purge QUEUE [AGE]")
	command(t, listen, control+" purge mail", 1, "purge mail: Delete its mail? [y/N]", "nothing was done")
	if runs.Load() != 0 {
		t.Fatal("it ran without a yes")
	}
	out := commandWithInput(t, "y\n", listen, control+" purge mail old", 0, "1 of 2", `purged ["mail" "old"]`, "two lines")
	lacks(t, out, "\x1b")
	command(t, listen, control+" restart db", 0, "db has restarted, and is up")
	command(t, listen, control+" restart nobody", 1, "not found")
	command(t, listen, control+" log-level debug", 0, "the log level is debug")
}

func TestACommandThatAnAnswerOffersCanBePastedIntoAShell(t *testing.T) {
	a := start(t, withToken)
	args := []string{"tenants/acme", "*", "", "it's $HOME", "-1"}
	must(t, a.controller.Probes().Control(probes.Control{
		Name: "list", Label: "List", Params: []probes.Param{{Name: "search", Optional: true}},
		Run: func(_ context.Context, call probes.Call) (probes.Answer, error) {
			return probes.Answer{Message: "searched " + call.Args[0], Actions: []probes.Action{{Control: "list", Args: args, Label: "More"}}}, nil
		},
	}))
	out := command(t, a.service("ops").Address, "control --ops.admin-token "+token+" list", 0)
	_, offered, _ := strings.Cut(out, "More:")
	words, err := exec.CommandContext(t.Context(), "sh", "-c", "printf '%s|' "+offered).Output()
	if want := "control|list|--|" + strings.Join(args, "|") + "|"; err != nil || string(words) != want {
		t.Errorf("a shell reads %q as %q (%v), want %q", offered, words, err, want)
	}
}

func TestControlsAreNotOfferedWithoutAToken(t *testing.T) {
	a := start(t)
	addPurge(a)
	a.control("purge", "queue=a", http.StatusNotFound, "ops.admin-token")
	lacks(t, a.page(""), "Purge", "Restart ")
}

func TestAnAdminRouteNeedsTheToken(t *testing.T) {
	flush := func() http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "flushed") })
	}
	a := start(t, withToken, ops.AdminRoute("POST /cache/flush", flush))
	if code, body := a.call(http.MethodPost, "/cache/flush", ""); code != http.StatusUnauthorized || strings.Contains(body, "flushed") {
		t.Errorf("without the token it answers %d: %s", code, body)
	}
	a.admin(http.MethodPost, "/cache/flush", "", http.StatusOK, "flushed")
}

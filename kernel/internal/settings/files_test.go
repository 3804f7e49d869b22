package settings_test

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
)

func (src sources) refuse(t *testing.T, want string) error {
	t.Helper()
	_, got, err := src.load(t)
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("%.200q\ngot %+v, %.300v\nwant an error with %q", src.file, got, err, want)
	}
	return err
}

func TestWhatYAMLWouldMisreadIsRefusedWithoutShowingIt(t *testing.T) {
	for file, want := range map[string]string{
		"db:\n  password: !hunter2\n":                        "line 2: YAML reads a word that begins with ! as a tag",
		"db:\n  password: !!hunter2\n":                       "as a tag",
		"db:\n  password: ! hunter2\n":                       "as a tag",
		"db:\r\n  schema: é\r\n  password: !\r\n":            "line 3: YAML reads",
		"db:\n  password: !!binary hunter2=\n":               "as a tag",
		"db: !include hunter2.yaml":                          "as a tag",
		"db:\n  password: &hunter2\n":                        "db.password: line 2: YAML does not read a value that begins with # or &",
		"db:\n  password: #hunter2\n  mode: fast":            "db.password: line 2: YAML does not read",
		"db:\n  hosts:\n  - #hunter2\n":                      "item 1: line 3: YAML does not read",
		"db:\n  peers:\n  - token: #hunter2\n":               "token: line 3: YAML does not read",
		"db:\n  password: *hunter2\n":                        "line 2: an alias has no anchor",
		"db: {mode: fast, password:hunter2}":                 "put a space after each colon",
		"db: {password: a,hunter2}":                          "quote a value that holds a comma",
		"db: {labels: {a: b,hunter2}}":                       "quote a value that holds a comma",
		"db:\n  password hunter2: x":                         "unknown key db.password...",
		"db:\n  max-conns: 5\n    password:hunter2\n":        "is not a valid uint8",
		"db:\n  mode: postgres://app:hunter2@db\n":           "is not one of",
		"db:\n  password: {hunter2: x}\n":                    "the secret is not a valid string",
		"db:\n  labels: {{ .Values.hunter2 }}\n":             "a template that was not filled in",
		"db:\n  password: ${hunter2:?it is needed}\n":        "only ${NAME} and ${NAME:-default} are expanded",
		"db: {password: ${hunter2}}":                         "quote a value that holds ${NAME}",
		"db:\n  password: ${A:-${hunter2}}\n":                "cannot hold another ${",
		"db: {peers: [{token: hunter2, token-file: /x}]}":    "token is set twice",
		"db: {peers: [{retry.wait: 1s, retry: {wait: 2s}}]}": "retry.wait is set twice",
	} {
		if err := (sources{file: file}).refuse(t, want); strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the error shows the secret: %v", err)
		}
	}
}

func TestCommentsAndStandardTagsAreNotMistakes(t *testing.T) {
	sources{file: "x-shared: &shared {mode: fast}\ndb: #main\n  <<: *shared\n  schema: !!str 2\n  password: # none\n  cache: #4MiB\n  tls: &tls\n"}.
		expect(t, func(c *db) { c.Mode, c.Version = "fast", "2" })
}

func TestPlaceholdersAreExpandedInValues(t *testing.T) {
	env := map[string]string{"A": "x: [y] #z", "EMPTY": "", "NESTED": "${A}", "N": "7"}
	for written, want := range map[string]string{
		"${A}":                "x: [y] #z",
		"'<${N}${N}>'":        "<77>",
		"${UNSET:-a:b c}":     "a:b c",
		"${EMPTY:-fallback}":  "fallback",
		"${N:-fallback}":      "7",
		"a${EMPTY}${UNSET:-}": "a",
		"${NESTED}":           "${A}",
		"$${A}":               "${A}",
		"pa$$word$":           "pa$$word$",
		"$2a$10$N $N ${ ${1}": "$2a$10$N $N ${ ${1}",
	} {
		sources{file: "db:\n  schema: " + written, env: env}.expect(t, func(c *db) { c.Version = want })
	}
	sources{file: "db:\n  max-conns: ${N}\n  peers:\n  - name: ${N}\n  labels:\n    ${N}: ${N}", env: env}.expect(t, func(c *db) {
		c.MaxConns, c.Peers, c.Labels = 7, []peer{{Name: "7"}}, map[string]string{"${N}": "7"}
	})
	sources{args: []string{"--db.schema=${N}", "--db.password-file", write(t, "password", "${N}")}, env: env}.
		expect(t, func(c *db) { c.Version, c.Password = "${N}", "${N}" })
	_ = sources{file: "db:\n  password: ${UNSET}"}.refuse(t, "app.yaml:2: db.password: the variable UNSET is not set")
}

func TestALaterFileOverridesKeyByKey(t *testing.T) {
	sources{
		file:      "db: {mode: fast, max-conns: 5, hosts: [x, y], password-file: /only/in/production}",
		laterFile: "db: {max-conns: 6, mode: , hosts: [z], password: local}",
	}.expect(t, func(c *db) { c.Mode, c.MaxConns, c.Hosts, c.Password = "fast", 6, []string{"z"}, "local" })
	_ = sources{file: "db: {max-conns: many}", laterFile: "db: {max-conns: 6}"}.refuse(t, "app.yaml:1: db.max-conns")
}

func TestAnEmptySecretGivesWayToItsFile(t *testing.T) {
	path := write(t, "password", "\xFF\xFEp\x00w\x00\r\x00\n\x00") // as PowerShell saves it
	for _, file := range []string{"db: {password: '', password-file: %s}", "db: {password-file: %s, password: ''}"} {
		sources{file: fmt.Sprintf(file, path)}.expect(t, func(c *db) { c.Password = "pw" })
	}
}

func TestAPipeIsReadOnce(t *testing.T) {
	pipe, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer pipe.Close()
	fmt.Fprintln(writer, "piped")
	writer.Close()
	r := sources{args: []string{fmt.Sprint("--db.password-file=/dev/fd/", pipe.Fd())}}.reader(t, "db", defaults)
	for range 2 {
		if _, got, err := read[db](r, "db"); err != nil || got.Password != "piped" || r.Changed() {
			t.Errorf("got %q, %v", string(got.Password), err)
		}
	}
}

func TestAnotherProgramsKeysAreIgnoredAndMistakesAreNot(t *testing.T) {
	src := sources{ignored: []string{"worker", "db.replica", "shared.a.b"}}
	src.file = "worker:\n  token: ${UNSET}\nworker.count: 2\ndb: {mode: fast, replica: {url: x}}\nshared: {a: {b: 1}}"
	src.expect(t, func(c *db) { c.Mode = "fast" })
	for file, want := range map[string]string{
		"wroker: {count: 2}":        "unknown key wroker.count (the nearest is worker)",
		"db: {mdoe: fast}":          "unknown key db.mdoe",
		"shared: {a: {b: 1, c: 2}}": "unknown key shared.a.c",
	} {
		src.file = file
		_ = src.refuse(t, want)
	}
}

func TestAServiceLinkIsNotASetting(t *testing.T) {
	type service struct {
		Port                     string
		ServiceHost, ServicePort string
	}
	link := func(more ...string) map[string]string {
		env := map[string]string{
			"MY_APP_DB_PORT": "tcp://10.0.0.1:5432", "MY_APP_DB_PORT_5432_TCP": "tcp://10.0.0.1:5432",
			"MY_APP_DB_SERVICE_HOST": "10.0.0.1", "MY_APP_DB_SERVICE_PORT": "5432",
		}
		for i := 0; i < len(more); i += 2 {
			env[more[i]] = more[i+1]
		}
		return env
	}
	for want, env := range map[service]map[string]string{
		{}:                          link(),
		{Port: "6000"}:              link("MY_APP_DB_PORT", "6000"),
		{ServiceHost: "elsewhere"}:  link("MY_APP_DB_SERVICE_HOST", "elsewhere"),
		{Port: "tcp://10.0.0.1:23"}: {"MY_APP_DB_PORT": "tcp://10.0.0.1:23"},
	} {
		if _, got, err := read[service](sources{env: env}.reader(t, "db", service{}), "db"); err != nil || got != want {
			t.Errorf("%v: got %+v, %v; want %+v", env, got, err, want)
		}
	}
	type numbered struct{ Port uint16 }
	alone := sources{env: map[string]string{"MY_APP_DB_PORT": "udp://[fd00::1]:53"}}
	if _, got, err := read[numbered](alone.reader(t, "db", numbered{1}), "db"); err != nil || got.Port != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestASmallFileCannotTakeMuchMemory(t *testing.T) {
	long := strings.Repeat("k", 50_000)
	doubling := "x-0: &a0 [x, x, x, x]\n"
	for i := range 30 {
		doubling += fmt.Sprintf("x-%d: &a%[1]d [*a%d, *a%[2]d, *a%[2]d, *a%[2]d]\n", i+1, i)
	}
	for file, want := range map[string]string{
		doubling: "aliases expand to more than",
		"db: {hosts: [&k " + long + strings.Repeat(", *k", 1000) + "]}":                        "aliases expand to more than",
		"? &k " + long + "\n: " + strings.Repeat("{*k : ", 60) + "1" + strings.Repeat("}", 60): "unknown key kkk",
		"? &k kk\n: " + strings.Repeat("{*k : ", 900) + "1" + strings.Repeat("}", 900):         "nest deeper than the limit",
		"db:\n  schema: " + strings.Repeat("${LONG}", 1000):                                    "variables expand to more than",
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_ = sources{file: file, env: map[string]string{"LONG": long}}.refuse(t, want)
		runtime.ReadMemStats(&after)
		if allocated := (after.TotalAlloc - before.TotalAlloc) >> 20; allocated > 64 {
			t.Errorf("%.40q allocated %d MiB", file, allocated)
		}
	}
}

package settings_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/spf13/pflag"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/settings"
)

type common struct{ Debug bool }

type peer struct {
	Name  string
	Token config.Secret
	Retry struct{ Wait time.Duration }
}

type db struct {
	common
	URL         config.URL
	Password    config.Secret
	Version     string `koanf:"schema"`
	Mode        string `oneof:"fast safe" help:"how to write"`
	MaxConns    uint8
	IdleTimeout time.Duration
	Cache       config.Size
	Ratio       *float64
	Bind        netip.Addr
	Hosts       []string
	Labels      map[string]string
	Peers       []peer
	TLS         struct{ CAFile string }
	Hook        func() `koanf:"-"`
}

func (c db) Validate() error {
	if c.MaxConns == 0 {
		return errors.New("max-conns must be at least 1")
	}
	return nil
}

var defaults = db{Mode: "safe", MaxConns: 4, IdleTimeout: time.Minute, Hosts: []string{"a"}}

type sources struct {
	file, laterFile string
	ignored         []string
	env             map[string]string
	args            []string
}

func write(t testing.TB, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// reader returns a reader of the sources, for the program "my-app" with one section.
func (src sources) reader(t testing.TB, section string, defaults any) *settings.Reader {
	t.Helper()
	r, flags := settings.NewReader(), pflag.NewFlagSet("", pflag.ContinueOnError)
	if err := r.Define(section, defaults); err != nil {
		t.Fatal(err)
	}
	r.AddFlags(flags)
	if err := errors.Join(flags.Parse(src.args), r.Ignore(src.ignored...)); err != nil {
		t.Fatal(err)
	}
	files := []string{write(t, "app.yaml", src.file)}
	if src.laterFile != "" {
		files = append(files, write(t, "later.yaml", src.laterFile))
	}
	r.UseProcess(settings.Process{Name: "my-app", Files: files, Environment: src.env})
	return r
}

func read[T any](r *settings.Reader, section string) (*settings.Values, T, error) {
	var value any
	values, err := r.Read()
	if err == nil {
		value, err = values.Section(settings.SectionID{Name: section, Type: reflect.TypeFor[T]()})
	}
	decoded, _ := value.(T)
	return values, decoded, err
}

func (src sources) load(t *testing.T) (*settings.Values, db, error) {
	return read[db](src.reader(t, "db", defaults), "db")
}

func (src sources) expect(t *testing.T, change func(*db)) *settings.Values {
	t.Helper()
	want := defaults
	change(&want)
	s, got, err := src.load(t)
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%v\ngot  %+v, %v\nwant %+v", src, got, err, want)
	}
	return s
}

func TestFlagsOverrideVariablesOverrideTheFile(t *testing.T) {
	src := sources{
		file: "db: {mode: fast, max-conns: 5, idle-timeout: 5s, labels: {a: b}, hosts: [x]}",
		env:  map[string]string{"MY_APP_DB_MAX_CONNS": "6", "MY_APP_DB_IDLE_TIMEOUT": "6s", "MY_APP_DB_LABELS": "c=d", "MY_APP_DB_CACHE": "", "MY_APP_PORT": "tcp://x"},
		args: []string{"--db.idle-timeout=1s", "--db.idle-timeout", "7s", "--db.debug", "--db.hosts=p, q", "--db.hosts=r", "--db.tls.ca-file=ca"},
	}
	src.expect(t, func(c *db) {
		c.Mode, c.MaxConns, c.IdleTimeout, c.Debug = "fast", 6, 7*time.Second, true
		c.Labels, c.Hosts, c.TLS.CAFile = map[string]string{"c": "d"}, []string{"p", "q", "r"}, "ca"
	})
	r := src.reader(t, "db", defaults)
	if err := errors.Join(r.Set("db.idle-timeout", 8*time.Second), r.SetDefault("db.mode", "safe"), r.SetDefault("db.cache", "1KiB")); err != nil {
		t.Fatal(err)
	}
	if s, c, err := read[db](r, "db"); err != nil || c.IdleTimeout != 8*time.Second || c.Mode != "fast" || c.Cache != 1024 || s.IsSet("db.cache") {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestAFileAsPeopleSaveItReadsLikeACleanOne(t *testing.T) {
	const clean = "db:\n  schema: 1.10\n  max-conns: 10\n  debug: true\n  hosts: [a, b]\n"
	wide := []byte{0xFF, 0xFE}
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, file := range []string{
		clean, "\uFEFF" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), string(wide), strings.TrimSpace(clean),
		"---\n# a comment\n\n" + clean + "  tls:\n  cache: # unset\n---\n",
		"db:\n    schema: '1.10'  # pinned\n    max-conns: \"10\"\n    debug: Yes\n    hosts:\n    - a\n    - b\n    tls: {}\n",
		"db.schema: 1.10\ndb.max-conns: 010\ndb: {debug: on, hosts: 'a, b'}",
		"db:\n  <<: {schema: 1.10, max-conns: 3}\n  max-conns: 10\n  debug: 1\n  hosts: [&x a, b]\n",
		`{"db": {"schema": "1.10", "max-conns": 10, "debug": true, "hosts": ["a", "b"]}}`,
	} {
		sources{file: file}.expect(t, func(c *db) { c.Version, c.MaxConns, c.Debug, c.Hosts = "1.10", 10, true, []string{"a", "b"} })
	}
	for _, file := range []string{"", "\uFEFF", "# nothing\n", "db:\n", "---\n"} {
		sources{file: file}.expect(t, func(*db) {})
	}
}

func TestAMistakeNamesItsSourceItsKeyAndTheNearestValidOne(t *testing.T) {
	for want, src := range map[string]sources{
		"app.yaml:3: unknown key db.max_conns (the nearest is db.max-conns)":      {file: "db:\n  mode: fast\n  max_conns: 1"},
		"unknown key db.idle (the nearest is db.idle-timeout)":                    {file: "db.idle: 1s"},
		"app.yaml:1: unknown key mode (the nearest is db.mode)":                   {file: "mode: fast"},
		"app.yaml:2: unknown key dbs.mode (the nearest is db.mode)":               {file: "dbs:\n  mode: fast"},
		`app.yaml:1: db.idle-timeout: the duration "30" needs a unit, as in 30s`:  {file: "db: {idle-timeout: 30}"},
		`variable MY_APP_DB_MAX_CONNS: db.max-conns: "300" is not a valid uint8`:  {env: map[string]string{"MY_APP_DB_MAX_CONNS": "300"}},
		`flag --db.mode: db.mode: "fsat" is not one of fast, safe (the nearest i`: {args: []string{"--db.mode=fsat"}},
		"max-conns must be at least 1 (db.max-conns is from flag --db.max-conns)": {args: []string{"--db.max-conns=0"}},
		`"1,5MB" is not a size`:                                                   {args: []string{"--db.cache=1,5MB"}},
		`"maybe" is neither true nor false`:                                       {args: []string{"--db.debug=maybe"}},
		"db.bind: ParseAddr":                                                      {args: []string{"--db.bind=here"}},
		"db.password-file: open /no/such":                                         {args: []string{"--db.password-file=/no/such"}},
		"db.schema: needs one string, not a list":                                 {file: "db: {schema: [a]}"},
		"db is a section, and needs keys":                                         {file: "db: 5"},
		"item 1: unknown key nome (the nearest is name)":                          {file: "db: {peers: [{nome: a}]}"},
		`"mode" is already defined at line 2`:                                     {file: "db:\n  mode: fast\n  mode: safe"},
		"db.mode is also set by":                                                  {file: "db.mode: fast\ndb: {mode: safe}"},
		"a second YAML document":                                                  {file: "db: {}\n---\ndb: {}"},
		"line 2: found character that cannot start any token (indent with spaces": {file: "db:\n\tmode: fast"},
		"line 2 has a no-break space":                                             {file: "db:\n  mode:\u00a0fast\n  schema: a"},
		"remove the lines of ```":                                                 {file: "```yaml\ndb: {}\n```"},
		"contains itself":                                                         {file: "db: &x {labels: *x}"},
		"expected sections of keys":                                               {file: "db.mode=fast"},
		"app.yaml is larger than the limit of 1MiB":                               {file: strings.Repeat("#", 1<<20+1)},
		"db.labels: needs entries of the form name=value":                         {args: []string{"--db.labels=a"}},
		`db.idle-timeout: "1 day" is not a duration such `:                        {args: []string{"--db.idle-timeout=1 day"}},
	} {
		if _, _, err := src.load(t); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestBadDefinitionsAreRefused(t *testing.T) {
	for want, second := range map[string]any{
		"needs a struct":       5,
		"cannot be configured": struct{ C chan int }{},
		"time.Location cannot": struct{ Zone time.Location }{},
		"sync.Mutex cannot":    struct{ Lock *sync.Mutex }{},
		"defined twice":        struct{ Mode string }{},
		"cannot be told apart": struct{ Max struct{ Conns int } }{},
	} {
		s := settings.NewReader()
		if err := errors.Join(s.Define("db", defaults), s.Define("db", second)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSecretsComeFromFilesAndAreNeverShown(t *testing.T) {
	s := sources{
		file: "db: {peers: [{name: p, token: hunter2, retry: {wait: 1s}}], url: 'nats://me:hun,t@er2@a:1,tls://hunter2@b?token=hunter2'}",
		args: []string{"--db.password-file", write(t, "password", "\uFEFFhunter2 \r\n")},
	}.expect(t, func(c *db) {
		c.Password, c.URL, c.Peers = "hunter2 ", "nats://me:hun,t@er2@a:1,tls://hunter2@b?token=hunter2", []peer{{Name: "p", Token: "hunter2"}}
		c.Peers[0].Retry.Wait = time.Second
	})
	section, _ := s.Section(settings.SectionID{Name: "db", Type: reflect.TypeFor[db]()})
	c := section.(db)
	encoded, _ := json.Marshal([]any{c.Password, c.URL, c.Peers})
	if shown := fmt.Sprintf("%s %s %v %+v %#v %s", s.YAML(), sources{}.reader(t, "db", c).Help("app"), c, c, c, encoded); strings.Contains(shown, "hun") {
		t.Errorf("a secret is shown: %s", shown)
	}
	if got, want := c.URL.String(), "nats://****@a:1,tls://****@b?token=****"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestThePrintedConfigurationReadsBackTheSame(t *testing.T) {
	s, first, err := sources{args: []string{
		"--db.schema=null", "--db.cache=1500", "--db.ratio=0.25", "--db.bind=::1", "--db.hosts=['a,b', 'y']", "--db.labels=on=1.10",
		"--db.peers=[{name: 'x: y', retry: {wait: 90s}}]", "--db.tls.ca-file=a #b\nc",
	}}.load(t)
	if err != nil || *first.Ratio != 0.25 || first.Hosts[0] != "a,b" {
		t.Fatalf("got %+v, %v", first, err)
	}
	sources{file: s.YAML()}.expect(t, func(c *db) { *c = first })

	help := sources{}.reader(t, "db", defaults).Help("app")
	for _, want := range []string{"db:\n", "--db.mode fast|safe (default safe)\n      how to write [$APP_DB_MODE]", "--db.idle-timeout duration (default 1m0s)"} {
		if !strings.Contains(help, want) {
			t.Errorf("the help lacks %q: %s", want, help)
		}
	}
}

func TestWhatASourceDoesNotMentionKeepsItsDefault(t *testing.T) {
	type security struct {
		Cert   string
		Verify bool
	}
	type files struct {
		TLS   *security
		Mode  os.FileMode
		Kinds []string `oneof:"a b"`
		Names []string
	}
	base := files{TLS: &security{Verify: true}}
	r := sources{file: "f: {tls: {cert: c}, mode: 0640, kinds: 'a,B'}", args: []string{`--f.names=["x,y"]`, "--f.names=z"}}.reader(t, "f", base)
	s, got, err := read[files](r, "f")
	if err != nil {
		t.Fatal(err)
	}
	want := files{&security{"c", true}, 0o640, []string{"a", "b"}, []string{"x,y", "z"}}
	if !reflect.DeepEqual(got, want) || base.TLS.Cert != "" || !strings.Contains(s.YAML(), "mode: 0640") {
		t.Errorf("got %+v, %v, and\n%s", got, err, s.YAML())
	}
	if err := r.Set("f.kinds", []string{"c"}); err == nil {
		t.Error("an item that is not one of the choices was taken")
	}
}

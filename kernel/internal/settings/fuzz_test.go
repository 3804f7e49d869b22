package settings_test

import (
	"net/url"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/settings"
)

// everything has a key of each kind, but for secrets: a fuzzed file must not name other files.
type everything struct {
	Text    string
	On      bool
	Number  int32
	Ratio   float64
	Wait    time.Duration
	Size    config.Size
	Mode    os.FileMode
	Kind    string `oneof:"fast safe"`
	List    []string
	Labels  map[string]string
	Pool    *pool
	Tenants map[string][]*struct{ Pool pool }
	Block   map[string]any
	Address []url.URL
}

// FuzzRead checks that no file makes the reader panic, and that the values it accepts are
// printed as a file that gives the same values.
func FuzzRead(f *testing.F) {
	for _, seed := range []string{
		"", "\uFEFFtext: a\r\non: yes\r\n", "\xFF\xFEo\x00n\x00:\x00 \x001\x00", "---\nnumber: 1e+06\n---\n",
		"ratio: 0.5\nwait: 1h30m\nsize: 1.5MiB\nmode: 2775\nkind: FAST", "text: ${A} $${B} ${C:-d}", "text: !tag", "text: #lost",
		"list: [&a x, *a, 'y, z', ~]\nlabels: a=b,c=d", "x-p: &p {size: 1}\npool: {<<: [*p], size: 2}", "pool.size: -1",
		"tenants:\n  a:\n  - pool:\n  -\n", "block: {a: [1, '1', 1.10, {b: null}], '<<': |x}", "block:\n  a: |\n    two\n    lines\n",
		"address: [/x, 'https://example.com/?a=b']", "list: '[[a]]'", "? [a]\n: b", "a: &a [*a]", `{"text": "\u00e9\t", "list": []}`,
	} {
		f.Add(seed)
	}
	path := write(f, "fuzzed.yaml", "")
	r := settings.NewReader()
	if err := r.Define("", everything{}); err != nil {
		f.Fatal(err)
	}
	r.UseProcess(settings.Process{Files: []string{path}, Environment: map[string]string{"A": "a: [b"}})
	readText := func(t *testing.T, text string) (*settings.Values, everything, error) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return read[everything](r, "")
	}
	f.Fuzz(func(t *testing.T, text string) {
		values, first, err := readText(t, text)
		if err != nil {
			return
		}
		printed := values.YAML()
		if strings.Contains(printed, "****") || !utf8.ValidString(text) || len(printed) > 1<<20 {
			return
		}
		again, second, err := readText(t, printed)
		if err != nil {
			t.Fatalf("%q is printed as\n%s\nwhich is refused: %v", text, printed, err)
		}
		first.Address, second.Address = nil, nil // a URL has several spellings
		if !reflect.DeepEqual(first, second) {
			t.Fatalf("%q is printed as\n%s\nwhich reads as\n%s", text, printed, again.YAML())
		}
	})
}

package settings_test

import (
	"errors"
	"net/url"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

type holder[T any] struct{ V T }

func readValue[T any](t *testing.T, written string) (T, error) {
	t.Helper()
	values, got, err := read[holder[T]](sources{file: "v: " + written}.reader(t, "", holder[T]{}), "")
	if err == nil && !strings.Contains(values.YAML(), "****") {
		_, again, err := read[holder[T]](sources{file: values.YAML()}.reader(t, "", holder[T]{}), "")
		if err != nil || !reflect.DeepEqual(again, got) {
			t.Errorf("%s is printed as %s, which reads as %+v, %v", written, values.YAML(), again.V, err)
		}
	}
	return got.V, err
}

func reads[T any](t *testing.T, written string, want T) {
	t.Helper()
	if got, err := readValue[T](t, written); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %#v, %v; want %#v", written, got, err, want)
	}
}

func refuses[T any](t *testing.T, written, want string) {
	t.Helper()
	if got, err := readValue[T](t, written); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("%s: got %#v, %v; want an error with %q", written, got, err, want)
	}
}

func TestWholeNumbersMayHavePassedThroughAFloat(t *testing.T) {
	reads(t, "1e+06", 1_000_000)
	reads(t, "-1.5E3", -1500)
	reads(t, "8.0", uint8(8))
	reads(t, "9.007199254740993e+15", int64(9007199254740993))
	reads(t, "1.048576e+06", config.Size(1<<20))
	reads(t, "1.5KiB", config.Size(1536))
	reads(t, "1e+06", "1e+06")
	refuses[int](t, "1.5", "not a valid int")
	refuses[int](t, "1.25e+01", "not a valid int")
	refuses[int](t, "1.000", "not a valid int")
	refuses[int32](t, "1e+10", "out of range")
	refuses[config.Size](t, "1.000", "not a size")
	refuses[float64](t, "NaN", "not a number")
}

func TestAModeKeepsItsSpecialBits(t *testing.T) {
	reads(t, "2775", 0o775|os.ModeSetgid)
	reads(t, "0o5700", 0o700|os.ModeSetuid|os.ModeSticky)
	refuses[os.FileMode](t, "17777", "not a file mode")
	refuses[os.FileMode](t, "493", "not a file mode")
}

func TestURLsAndZones(t *testing.T) {
	reads(t, "https://example.com/x?a=b", &url.URL{Scheme: "https", Host: "example.com", Path: "/x", RawQuery: "a=b"})
	reads(t, "[/path]", []url.URL{{Path: "/path"}})
	reads(t, "", (*url.URL)(nil))
	reads(t, "UTC", time.UTC)
	refuses[*url.URL](t, "example.com:8080", "is not a URL")
	refuses[*url.URL](t, "postgres://app:hunter2%zz@db", "is not a URL")
	refuses[*time.Location](t, "Mars/Olympus", "is not a time zone")

	r := sources{file: "v-file: " + write(t, "url", "postgres://app:hunter2@db\n")}.reader(t, "", holder[*url.URL]{})
	values, got, err := read[holder[*url.URL]](r, "")
	if err != nil || got.V.User.String() != "app:hunter2" || !strings.Contains(values.YAML(), "postgres://****@db") {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestABlockOfAnyKeysKeepsWhatWasWritten(t *testing.T) {
	reads(t, "{a: 1, b: '1', c: true, d: 0.5, e: 1.10, f: 007, g: [x, {h: 1e+06}], i: null, j.k: no, l: 2.0}", map[string]any{
		"a": 1, "b": "1", "c": true, "d": 0.5, "e": "1.10", "f": "007", "g": []any{"x", map[string]any{"h": 1_000_000}}, "i": nil, "j.k": "no", "l": 2.0,
	})
	r := sources{file: "v: {id: shown, oidc: {clientSecret: hunter2}, dsn: 'postgres://a:hunter2@db'}"}.reader(t, "", holder[map[string]any]{})
	values, _, err := read[holder[map[string]any]](r, "")
	if err != nil || strings.Contains(values.YAML(), "hunter2") || !strings.Contains(values.YAML(), "shown") {
		t.Errorf("got %v, and %s", err, values.YAML())
	}
}

type login struct {
	User     string
	Password config.Secret
	Pool     pool
}

type pool struct{ Size int }

func (p pool) Validate() error {
	if p.Size == 13 {
		panic("unlucky")
	}
	if p.Size < 0 {
		return errors.New("size must not be negative")
	}
	return nil
}

func TestAnOptionalSectionIsNilUntilASourceMentionsIt(t *testing.T) {
	reads(t, "", (*login)(nil))
	reads(t, "\n  # user: ann", (*login)(nil))
	reads(t, "{}", &login{})
	src := sources{file: "v.user: ann", env: map[string]string{"MY_APP_V_PASSWORD": "pw"}, args: []string{"--v.pool.size=2"}}
	r := src.reader(t, "", holder[*login]{})
	for _, step := range []struct{ set, want *login }{
		{want: &login{"ann", "pw", pool{2}}},
		{set: &login{User: "bob"}, want: &login{User: "bob"}},
	} {
		if step.set != nil {
			if err := r.Set("v", step.set); err != nil {
				t.Fatal(err)
			}
		}
		if _, got, err := read[holder[*login]](r, ""); err != nil || !reflect.DeepEqual(got.V, step.want) {
			t.Errorf("got %+v, %v; want %+v", got.V, err, step.want)
		}
	}
	err := r.Set("v", nil)
	if _, got, _ := read[holder[*login]](r, ""); err != nil || got.V != nil {
		t.Errorf("got %+v, %v", got.V, err)
	}
}

func TestNestedValuesGetWhatTopLevelKeysHave(t *testing.T) {
	path := write(t, "password", "mounted\n")
	reads(t, "[{password-file: "+path+"}]", []login{{Password: "mounted"}})
	reads(t, "{a: [{v: {password-file: "+path+"}}]}", map[string][]holder[*login]{"a": {{&login{Password: "mounted"}}}})
	reads(t, "\n  a:\n    pool:\n      # size: 1\n  b:\n  c: {pool.size: 2}", map[string]*login{"a": {}, "b": {}, "c": {Pool: pool{2}}})
	refuses[[]login](t, "[{password-file: /no/such}]", "item 1: password-file: open /no/such")
	refuses[login](t, "{pool: {size: -1}}", "v: pool: size must not be negative (v.pool.size is from ")
	refuses[*pool](t, "{size: -1}", "v: size must not be negative")
	refuses[map[string][]*login](t, "{a: [{}, {pool.size: -1}]}", "v: a: item 2: pool: size must not be negative")
	refuses[struct{ pool }](t, "{size: -1}", "v: size must not be negative")
	refuses[pool](t, "{size: 13}", "unlucky")

	type node struct {
		Name string
		Next *node
	}
	reads(t, "{name: a, next: {name: b, next: {name: c}}}", node{"a", &node{"b", &node{Name: "c"}}})
}

// lenientPool replaces the method that it embeds.
type lenientPool struct{ pool }

func (lenientPool) Validate() error { return nil }

func TestAnEmbeddedValidateCanBeReplaced(t *testing.T) {
	reads(t, "{size: -1}", lenientPool{pool{-1}})
}

func TestNoTwoReadingsShareADefault(t *testing.T) {
	type shared struct {
		Lists map[string][]string
		Login *login
		Block map[string]any
	}
	fresh := func() shared {
		return shared{map[string][]string{"a": {"b"}}, &login{User: "ann"}, map[string]any{"a": []any{1}}}
	}
	defaults := fresh()
	r := sources{}.reader(t, "s", defaults)
	for range 2 {
		_, got, err := read[shared](r, "s")
		if err != nil || !reflect.DeepEqual(got, fresh()) {
			t.Fatalf("got %+v, %v", got, err)
		}
		got.Lists["a"][0], got.Login.User, got.Block["a"].([]any)[0] = "changed", "changed", 2
	}
	if !reflect.DeepEqual(defaults, fresh()) {
		t.Errorf("the defaults became %+v", defaults)
	}
}

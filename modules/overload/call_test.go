package overload

import (
	"testing"

	"github.com/keelson/keelson/kernel/config"
)

// BenchmarkAdmit is what each call pays under normal load.
func BenchmarkAdmit(b *testing.B) {
	l, err := New(config.Fixed(DefaultConfig()), "test", Options{})
	if err != nil {
		b.Fatal(err)
	}
	route, ctx := l.Route("r"), b.Context()
	var c Call
	b.ReportAllocs()
	for b.Loop() {
		c = Call{}
		if err := c.Admit(ctx, route); err != nil {
			b.Fatal(err)
		}
		c.End()
	}
}

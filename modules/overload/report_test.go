package overload

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/probes"
)

func TestSheddingIsAFindingAndAFewLinesButLeavesReadinessAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.DebugLevel)
		s, registry := simulate(t, 0), probes.NewRegistry()
		s.Limiter = newLimiter(t, DefaultConfig(), Options{Logger: zap.New(core), Probes: registry})
		findings := func() []probes.Finding { return registry.Tables(probes.Filter{})[0].Findings }
		if got := findings(); len(got) > 0 {
			t.Errorf("before any load: %+v", got)
		}

		s.offer("GET /orders", 150, 40*second, pool(1, sleeps(20*ms)))
		got := findings()
		if len(got) != 1 || got[0].Severity != probes.SeverityWarn || !strings.Contains(got[0].Why, "on GET /orders (see test.overload.max-wait)") {
			t.Errorf("during the overload: %+v", got)
		}
		if report := registry.Report(probes.Readiness); report.Status != probes.OK {
			t.Errorf("readiness: %+v", report)
		}
		if refused := s.all().refused; refused < 3000 || logs.Len() != 2 || logs.All()[1].ContextMap()["pile_up"].(int64) < 2000 {
			t.Errorf("%d refusals logged %+v", refused, logs.All())
		}

		time.Sleep(time.Minute)
		if got := findings(); len(got) != 1 || got[0].Severity != probes.SeverityNote || got[0].What != "was refusing calls" {
			t.Errorf("a minute later: %+v", got)
		}
		time.Sleep(time.Hour)
		if got := findings(); len(got) > 0 {
			t.Errorf("an hour later: %+v", got)
		}
	})
}

func TestEveryBadKeyIsNamed(t *testing.T) {
	_, err := New(config.Fixed(Config{MaxWait: ms, MaxCalls: -1, RequestMemory: -1, DescriptorReserve: 100, DefaultDeadline: -1}), "http", Options{})
	for _, key := range []string{"max-wait", "max-calls", "request-memory", "descriptor-reserve", "default-deadline"} {
		if err == nil || !strings.Contains(err.Error(), "http.overload."+key+" must") {
			t.Errorf("%s: %v", key, err)
		}
	}
}

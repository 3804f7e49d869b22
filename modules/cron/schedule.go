package cron

import (
	"fmt"
	"strings"
	"time"
	_ "time/tzdata" // an image may have no zone files

	gocron "github.com/netresearch/go-cron"
)

// minInterval keeps a slot longer than the round trips that claim it.
const minInterval = 100 * time.Millisecond

// schedule returns the first slot after a time, or zero if there is none.
type schedule func(after time.Time) time.Time

func parseSchedule(spec string) (schedule, error) {
	text := strings.TrimSpace(spec)
	if !strings.HasPrefix(text, "CRON_TZ=") && !strings.HasPrefix(text, "TZ=") {
		text = "CRON_TZ=UTC " + text // the replicas' own zones may differ
	}
	const fields = gocron.Minute | gocron.Hour | gocron.Dom | gocron.Month | gocron.Dow | gocron.Descriptor | gocron.DowOrDom
	// Ten years reach the next February 29, even across a century.
	parsed, err := gocron.MustNewParser(fields).WithMinEveryInterval(minInterval).WithMaxSearchYears(10).Parse(text)
	if err != nil {
		return nil, fmt.Errorf("the schedule %q: %w", spec, err)
	}
	next := parsed.Next
	switch s := parsed.(type) {
	case gocron.ConstantDelaySchedule:
		next = every(s.Delay)
	case *gocron.SpecSchedule:
		next = onceInRepeatedHour(s)
	}
	if next(time.Now()).IsZero() {
		return nil, fmt.Errorf("the schedule %q never matches", spec)
	}
	return next, nil
}

// every counts from the Unix epoch, so that all replicas find the same slots.
func every(interval time.Duration) schedule {
	return func(after time.Time) time.Time {
		return time.Unix(0, (after.UnixNano()/int64(interval)+1)*int64(interval)).UTC()
	}
}

// onceInRepeatedHour drops the second of two slots with the same time of day, when the clocks
// go back. A schedule for every hour keeps both, and so keeps its pace.
func onceInRepeatedHour(s *gocron.SpecSchedule) schedule {
	const everyHour = 1<<24 - 1
	return func(after time.Time) time.Time {
		next := s.Next(after).In(s.Location)
		for s.Hour&everyHour != everyHour && !next.IsZero() && isRepeat(next) {
			next = s.Next(next).In(s.Location)
		}
		return next
	}
}

// isRepeat reports whether the clocks showed t's time of day once already, before they went back.
func isRepeat(t time.Time) bool {
	changed, _ := t.ZoneBounds()
	_, offset := t.Zone()
	_, offsetBefore := changed.Add(-time.Second).In(t.Location()).Zone()
	return !changed.IsZero() && t.Sub(changed) < time.Duration(offsetBefore-offset)*time.Second
}

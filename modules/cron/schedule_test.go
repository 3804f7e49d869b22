package cron

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func at(t *testing.T, text string) time.Time {
	t.Helper()
	parsed, err := time.Parse("2006-01-02 15:04", text)
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

// Times are in UTC. Berlin's clocks go forward on 2027-03-28 at 01:00, and back on 2027-10-31 at 01:00.
func TestSlots(t *testing.T) {
	for _, test := range []struct{ spec, from, want string }{
		{"30 2 * * *", "2027-01-02 02:30", "01-03 02:30, 01-04 02:30, 01-05 02:30"},
		{" @daily ", "2027-01-02 12:00", "01-03 00:00, 01-04 00:00, 01-05 00:00"},
		{"@every 7h", "1970-01-01 08:00", "01-01 14:00, 01-01 21:00, 01-02 04:00"},
		{"0 0 13 * FRI", "2027-01-02 00:00", "01-08 00:00, 01-13 00:00, 01-15 00:00"},
		{"0 0 29 2 *", "2096-03-01 00:00", "02-29 00:00, 02-29 00:00, 02-29 00:00"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2027-03-27 00:00", "03-27 01:30, 03-28 01:30, 03-29 00:30"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2027-10-30 00:00", "10-30 00:30, 10-31 00:30, 11-01 01:30"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2027-10-31 00:45", "11-01 01:30, 11-02 01:30, 11-03 01:30"},
		{"CRON_TZ=Europe/Berlin 30 * * * *", "2027-03-27 23:45", "03-28 00:30, 03-28 01:30, 03-28 02:30"},
		{"CRON_TZ=Europe/Berlin @hourly", "2027-10-30 23:30", "10-31 00:00, 10-31 01:00, 10-31 02:00"},
	} {
		next, err := parseSchedule(test.spec)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for slot := at(t, test.from); len(got) < 3; {
			slot = next(slot)
			got = append(got, slot.UTC().Format("01-02 15:04"))
		}
		if strings.Join(got, ", ") != test.want {
			t.Errorf("%q from %s: %q, want %s", test.spec, test.from, got, test.want)
		}
	}
}

func TestWhatIsClaimedAfterADowntime(t *testing.T) {
	hourly, err := parseSchedule("@hourly")
	if err != nil {
		t.Fatal(err)
	}
	last, now := claim{Through: at(t, "2027-01-02 00:00"), Missed: 1}, at(t, "2027-01-02 05:20")
	for policy, want := range map[MissedPolicy]struct {
		hours  []int
		missed int64
	}{RunLatest: {[]int{5}, 5}, SkipMissed: {nil, 6}, RunEach: {[]int{1, 2, 3, 4, 5}, 1}} {
		j := &job{settings: settings{missed: policy}, next: hourly}
		claims := j.plan(last, now, now)
		var hours []int
		for _, c := range claims {
			if !c.Slot.IsZero() {
				hours = append(hours, c.Slot.Hour())
			}
		}
		final := claims[len(claims)-1]
		if !slices.Equal(hours, want.hours) || final.Missed != want.missed || final.Through.Hour() != 5 {
			t.Errorf("policy %d runs the hours %v, and ends with %+v", policy, hours, final)
		}
		// Neither a restart nor a clock that has gone back claims anything again.
		if again := slices.Concat(j.plan(final, now, now), j.plan(final, last.Through, now)); len(again) > 0 {
			t.Errorf("policy %d then claims %v", policy, again)
		}
	}
}

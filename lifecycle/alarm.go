package lifecycle

import "time"

// alarm is a unit's one timer: its backoff, start timeout or stop deadline. Nearly
// every stop sets one that never rings, so the group keeps a few for reuse.
type alarm struct {
	timer *time.Timer
	unit  *unit
	ring  func(*unit)
}

const mostSpareAlarms = 16

// setAlarm replaces the unit's alarm. ring is called with the lock.
func (u *unit) setAlarm(d time.Duration, ring func(*unit)) {
	u.clearAlarm()
	if last := len(u.alarms) - 1; last >= 0 {
		u.alarm, u.alarms = u.alarms[last], u.alarms[:last]
		u.alarm.timer.Reset(d)
	} else {
		u.alarm = u.newAlarm(d)
	}
	u.alarm.unit, u.alarm.ring = u, ring
}

func (gr *group) newAlarm(d time.Duration) *alarm {
	a := &alarm{}
	a.timer = time.AfterFunc(d, func() {
		gr.mu.Lock()
		defer gr.mu.Unlock()
		if u := a.unit; u != nil {
			u.alarm = nil
			a.ring(u)
		}
	})
	return a
}

func (u *unit) clearAlarm() {
	a := u.alarm
	if a == nil {
		return
	}
	u.alarm, a.unit = nil, nil
	// One that has already fired may be waiting for the lock, and is not reused.
	if a.timer.Stop() && len(u.alarms) < mostSpareAlarms {
		u.alarms = append(u.alarms, a)
	}
}

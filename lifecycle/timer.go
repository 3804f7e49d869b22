package lifecycle

import "time"

// unitTimer is a unit's one timer: its backoff, its start timeout or its stop deadline.
// Nearly every stop sets one that never fires, so the group keeps a few for reuse.
type unitTimer struct {
	timer  *time.Timer
	unit   *unit // nil once it has been cleared
	action func(*unit)
}

const maxSpareTimers = 16

// setTimer replaces the unit's timer. action is called with the lock held.
func (u *unit) setTimer(d time.Duration, action func(*unit)) {
	u.clearTimer()
	last := len(u.spareTimers) - 1
	if last >= 0 {
		u.timer, u.spareTimers = u.spareTimers[last], u.spareTimers[:last]
		u.timer.timer.Reset(d)
	} else {
		u.timer = u.newTimer(d)
	}
	u.timer.unit, u.timer.action = u, action
}

func (gr *group) newTimer(d time.Duration) *unitTimer {
	t := &unitTimer{}
	t.timer = time.AfterFunc(d, func() {
		gr.mu.Lock()
		defer gr.mu.Unlock()
		if t.unit != nil {
			t.unit.timer = nil
			t.action(t.unit)
		}
	})
	return t
}

func (u *unit) clearTimer() {
	t := u.timer
	if t == nil {
		return
	}
	u.timer, t.unit = nil, nil
	// One that has already fired may be waiting for the lock, so it is not reused.
	stopped := t.timer.Stop()
	if stopped && len(u.spareTimers) < maxSpareTimers {
		u.spareTimers = append(u.spareTimers, t)
	}
}

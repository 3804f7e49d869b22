package overload

import (
	"math"
	"time"
)

// demand tells whether shedding for the CPU is still needed.
//
// Shedding aims for a wait far below max-wait. Background work can keep the wait above that
// under any load, so refusals alone do not show that an overload goes on. Shedding is therefore
// relaxed whenever all calls might be served, and a wait past max-wait ends that trial.
type demand struct {
	relaxed     bool          // only a call that has waited for max-wait is refused
	lastTooLong time.Duration // when one last had
	served      float64       // the most calls that have lately been admitted in a second
	capacity    float64       // the same, of the latest period in which calls queued and all were admitted
	allowed     time.Duration // the wait on top of the target that it takes to come close to that
	period      period
}

// period counts the calls that were judged in about max-wait.
type period struct {
	began                     time.Duration
	beganRelaxed              bool
	arrived, admitted, onTime int
}

const (
	// servedFade is what a period without strict shedding leaves of an earlier throughput.
	servedFade = 0.7

	// A load of twice the throughput gets a trial after as long as the shedding had lasted at the
	// last wait past max-wait, one of four times after twice that, and so on. So few calls
	// of a long overload are slowed by trials. These bound that time, in multiples of max-wait.
	minTrialDelay, maxTrialDelay = 10, 150
)

func (d *demand) noteTooLong(now time.Duration) { d.lastTooLong, d.relaxed = now, false }

func (d *demand) count(admitted, onTime bool) {
	d.period.arrived++
	if admitted {
		d.period.admitted++
	}
	if onTime {
		d.period.onTime++
	}
}

// reviewIfDue ends the period when it is over.
func (d *demand) reviewIfDue(now, sheddingSince, maxWait time.Duration) {
	p := d.period
	if now-p.began < maxWait {
		return
	}
	seconds := (now - p.began).Seconds()
	if p.beganRelaxed {
		d.served *= servedFade
	}
	d.served = max(d.served, float64(p.admitted)/seconds)
	d.keepUpThroughput(p, seconds, maxWait)

	delay := min(max(d.lastTooLong-sheddingSince, minTrialDelay*maxWait), maxTrialDelay*maxWait)
	withinReach := float64(p.arrived)/seconds <= d.served*math.Exp2(float64(now-d.lastTooLong)/float64(delay))
	refusingIsUseless := p.onTime == 0
	d.relaxed = d.lastTooLong < p.began && (d.relaxed || withinReach || refusingIsUseless)
	d.period = period{began: now, beganRelaxed: d.relaxed}
}

// keepUpThroughput moves the wait that shedding aims for. Background work takes its turn in each
// pass through the queue, so the shorter the passes are, the less of the CPU is left for calls.
func (d *demand) keepUpThroughput(p period, seconds float64, maxWait time.Duration) {
	const tooFew, enough = 0.75, 0.85
	switch rate := float64(p.admitted) / seconds; {
	case p.admitted == p.arrived:
		if p.onTime < p.arrived {
			d.capacity = rate
		}
	case d.lastTooLong >= p.began: // the queue was being cleared
	case rate < tooFew*d.capacity:
		d.allowed = min(d.allowed+maxWait/4, maxWait*5/8)
	case rate > enough*d.capacity:
		d.allowed = max(d.allowed-maxWait/16, 0)
	}
}

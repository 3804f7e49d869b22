package fleet

import "github.com/prometheus/client_golang/prometheus"

// collector reads the fleet at each scrape.
type collector struct {
	fleet                                        *Fleet
	replicas, leading, hasLeader, keys, keysHere *prometheus.Desc
	unowned                                      *prometheus.Desc
}

func newCollector(f *Fleet) *collector {
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("keelson_fleet_"+name, help, labels, nil)
	}
	return &collector{
		fleet:     f,
		replicas:  desc("replicas", "Replicas that have a heartbeat."),
		leading:   desc("singleton_leading", "1 if this replica runs the singleton, and 0 if not.", "singleton"),
		hasLeader: desc("singleton_has_leader", "1 if some replica runs the singleton, as far as this one knows, and 0 if not.", "singleton"),
		keys:      desc("keys", "Keys in a key set.", "set"),
		keysHere:  desc("spread_keys", "Keys of a spread set that fall to this replica.", "set"),
		unowned:   desc("spread_unowned_shards", "Shards of a spread set that no replica holds, of 256.", "set"),
	}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{c.replicas, c.leading, c.hasLeader, c.keys, c.keysHere, c.unowned} {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
		if err != nil { // a name that is not UTF-8
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
	oneIf := map[bool]int{true: 1}
	gauge(c.replicas, len(c.fleet.leases.Replicas()))
	singletons, keySets := c.fleet.parts()
	for _, name := range singletons {
		holder, _, held := c.fleet.leases.Holder(singletonLease(name))
		gauge(c.leading, oneIf[holder.Self], name)
		gauge(c.hasLeader, oneIf[held], name)
	}
	for _, k := range keySets {
		state := k.state()
		gauge(c.keys, state.keys, state.name)
		if state.spread {
			gauge(c.keysHere, state.keysHere, state.name)
			gauge(c.unowned, state.shardsNobody, state.name)
		}
	}
}

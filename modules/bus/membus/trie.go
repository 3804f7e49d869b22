package membus

import (
	"math/rand/v2"
	"strings"
)

// node is one token of the patterns that are subscribed, so that the cost of a publish
// does not grow with the subscriptions that it does not reach.
type node struct {
	feeds     []*feed // whose pattern ends here
	next      map[string]*node
	one, rest *node // next["*"] and next[">"], without the look-up
}

func (n *node) link(token string, child *node) {
	switch token {
	case "*":
		n.one = child
	case ">":
		n.rest = child
	}
	if child == nil {
		delete(n.next, token)
		return
	}
	if n.next == nil {
		n.next = map[string]*node{}
	}
	n.next[token] = child
}

func (n *node) add(pattern string, f *feed) {
	for token := range strings.SplitSeq(pattern, ".") {
		if n.next[token] == nil {
			n.link(token, &node{})
		}
		n = n.next[token]
	}
	f.index, n.feeds = len(n.feeds), append(n.feeds, f)
}

// remove leaves no empty node behind.
func (n *node) remove(pattern string, f *feed) {
	if pattern == "" {
		last := len(n.feeds) - 1
		n.feeds[last].index = f.index
		n.feeds[f.index], n.feeds[last] = n.feeds[last], nil
		n.feeds = n.feeds[:last]
		return
	}
	token, rest, _ := strings.Cut(pattern, ".")
	child := n.next[token]
	child.remove(rest, f)
	if len(child.feeds) == 0 && len(child.next) == 0 {
		n.link(token, nil)
	}
}

// match appends the feeds whose pattern matches subject.
func (n *node) match(subject string, found []*feed) []*feed {
	for subject != "" {
		var token string
		token, subject, _ = strings.Cut(subject, ".")
		if n.rest != nil {
			found = append(found, n.rest.feeds...)
		}
		if n.one != nil {
			found = n.one.match(subject, found)
		}
		n = n.next[token]
		if n == nil {
			return found
		}
	}
	return append(found, n.feeds...)
}

// oneOfEachGroup keeps the feeds that are in no group, and one at random of each group.
func oneOfEachGroup(feeds []*feed) []*feed {
	type choice struct{ at, among int }
	chosen := map[string]choice{}
	kept := feeds[:0]
	for _, f := range feeds {
		if f.group == "" {
			kept = append(kept, f)
			continue
		}
		c := chosen[f.group]
		c.among++
		if c.among == 1 {
			c.at, kept = len(kept), append(kept, f)
		} else if rand.IntN(c.among) == 0 {
			kept[c.at] = f
		}
		chosen[f.group] = c
	}
	return kept
}

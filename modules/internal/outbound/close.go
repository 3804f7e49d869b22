package outbound

import (
	"context"
	"sync"

	"github.com/keelson/keelson/lifecycle"
)

// CloseWhenUnused is the end of a Run whose ctx has ended. It calls closeConn once users is
// done, or at the generation's stop deadline. If another generation may follow, it does so in
// the background, so that new calls do not wait for old ones.
func CloseWhenUnused(ctx context.Context, users *sync.WaitGroup, closeConn func()) {
	deadline, limited := lifecycle.StopContext(ctx).Deadline()
	service, release := lifecycle.Keep(ctx)
	waitAndClose := func(stop context.Context) {
		defer release()
		defer closeConn()
		if limited {
			var cancel context.CancelFunc
			stop, cancel = context.WithDeadline(stop, deadline)
			defer cancel()
		}
		unused := make(chan struct{})
		go func() { // ends with the last call, which closeConn cuts
			users.Wait()
			close(unused)
		}()
		select {
		case <-unused:
		case <-stop.Done():
		}
	}
	if service.Err() != nil {
		waitAndClose(lifecycle.StopContext(ctx))
	} else {
		go waitAndClose(lifecycle.StopContext(service))
	}
}

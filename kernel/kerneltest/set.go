package kerneltest

import "context"

// Set changes a configuration key in the running application, as kernel.Set does before the
// start, and reloads. It returns when the services that read the key are up again, and fails
// the test if the reload is refused.
func (a *App) Set(key string, value any) {
	a.t.Helper()
	if err := a.TrySet(key, value); err != nil {
		a.t.Fatalf("set %s: %v\n%s", key, err, a.summary())
	}
}

// TrySet is [App.Set], but returns why the reload was refused. A value that was refused stays
// set, as it would in a file, so later reloads are refused too until it is changed.
func (a *App) TrySet(key string, value any) error {
	if err := a.reader.Set(key, value); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), a.settings.patience)
	defer cancel()
	return a.reloader.Reload(ctx)
}

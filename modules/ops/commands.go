package ops

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/probes"
)

func statusCommand(ctx context.Context, store *config.Store, args []string) error {
	if len(args) > 1 {
		return kernel.ErrUsage
	}
	query := strings.Join(args, "")
	_, body, err := newClient(store).get(ctx, "/status?q="+url.QueryEscape(query))
	if err != nil {
		return err
	}
	colour := term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("NO_COLOR") == ""
	text, err := status.Text(body, query, colour)
	if err != nil {
		return fmt.Errorf("what answers at %s gave no status document: %w", store.Text("ops.listen"), err)
	}
	_, err = fmt.Print(text)
	return err
}

func probeCommand(ctx context.Context, store *config.Store, args []string) error {
	if len(args) != 1 || args[0] != "ready" && args[0] != "health" {
		return kernel.ErrUsage
	}
	code, body, err := newClient(store).get(ctx, "/"+args[0])
	if err != nil {
		return err
	}
	var report struct {
		Status   *probes.Status
		Problems []probes.Result
	}
	if json.Unmarshal(body, &report) != nil || report.Status == nil {
		return fmt.Errorf("what answers at %s gave no probe report", store.Text("ops.listen"))
	}
	verdict := status.ProbeText(args[0], probes.Report{Status: *report.Status, Problems: report.Problems})
	if code != http.StatusOK {
		return errors.New(verdict)
	}
	fmt.Println(verdict)
	return nil
}

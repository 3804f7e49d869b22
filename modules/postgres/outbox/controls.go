package outbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/keelson/keelson/probes"
)

const moveBack = `WITH moved AS (DELETE FROM keelson_outbox_set_aside WHERE $1 IN ('', id) RETURNING *)
INSERT INTO keelson_outbox (created_at, id, subject, header, data, delay)
SELECT created_at, id, subject, header, data, delay FROM moved ORDER BY position`

func (o *Outbox) addControls(registry *probes.Registry) error {
	return errors.Join(
		registry.Control(probes.Control{
			Name: "outbox-set-aside", Label: "Messages set aside", Help: "list the first 100 messages that the outbox has set aside",
			Run: o.listSetAside,
		}),
		registry.Control(probes.Control{
			Name: "outbox-retry", Label: "Retry", Help: "put a message that was set aside, or all of them, at the end of the outbox",
			Params: []probes.Param{{Name: "id", Optional: true}},
			Run:    o.changeSetAside("put back", moveBack),
		}),
		registry.Control(probes.Control{
			Name: "outbox-drop", Label: "Drop", Help: "delete a message that the outbox has set aside",
			Params:  []probes.Param{{Name: "id"}},
			Confirm: "The message will never be delivered. Go on?",
			Run:     o.changeSetAside("dropped", "DELETE FROM keelson_outbox_set_aside WHERE id = $1"),
		}),
	)
}

func (o *Outbox) listSetAside(ctx context.Context, _ probes.Call) (answer probes.Answer, err error) {
	var id, subject, reason string
	rows, _ := o.db.Query(ctx, "SELECT id, subject, reason FROM keelson_outbox_set_aside ORDER BY position LIMIT 100") // the rows report its error
	_, err = pgx.ForEachRow(rows, []any{&id, &subject, &reason}, func() error {
		answer.Items = append(answer.Items, probes.Item{
			Fields:  []probes.Field{{Name: "id", Value: id}, {Name: "subject", Value: subject}, {Name: "reason", Value: reason}},
			Actions: []probes.Action{{Control: "outbox-retry", Args: []string{id}}, {Control: "outbox-drop", Args: []string{id}}},
		})
		return nil
	})
	answer.Message = fmt.Sprintf("%d listed", len(answer.Items))
	return answer, err
}

// changeSetAside returns a control's function, which runs sql with the id that it is given.
func (o *Outbox) changeSetAside(done, sql string) func(context.Context, probes.Call) (probes.Answer, error) {
	return func(ctx context.Context, call probes.Call) (probes.Answer, error) {
		id := call.Args[0]
		changed, err := o.db.Exec(ctx, sql, id)
		if err != nil {
			return probes.Answer{}, err
		}
		if id != "" && changed.RowsAffected() == 0 {
			return probes.Answer{}, fmt.Errorf("%w: no message with the id %q is set aside", probes.ErrBadArgument, id)
		}
		notify(o.committed)
		notify(o.recheck)
		return probes.Answer{Message: fmt.Sprintf("%s %d", done, changed.RowsAffected())}, nil
	}
}

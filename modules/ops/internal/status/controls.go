package status

import (
	"encoding/json"
	"slices"
)

// RestartControl is the name of the control that each row of the tree of services has a button for.
const RestartControl = "restart"

// button opens the form of a control, with Arg as its first argument.
type button struct{ Control, Label, Arg string }

// Buttons returns a button for each of the named controls that the program offers.
func (d *document) Buttons(arg string, names []string) []button {
	var buttons []button
	for _, control := range d.Controls {
		if slices.Contains(names, control.Name) {
			buttons = append(buttons, button{control.Name, control.Label, arg})
		}
	}
	return buttons
}

// RestartButton returns the button of a service or a child, if the program offers controls.
func (d *document) RestartButton(path string) []button {
	return d.Buttons(path, []string{RestartControl})
}

// ControlsJSON describes the controls to the page's script.
func (d *document) ControlsJSON() (string, error) {
	encoded, err := json.Marshal(d.Controls)
	return string(encoded), err
}

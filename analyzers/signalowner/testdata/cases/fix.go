package cases

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/keelson/keelson/lifecycle"
)

var fix = lifecycle.Worker(func(context.Context) error {
	file, err := os.Open(fmt.Sprint(1))
	if err != nil {
		log.Fatal(err) // want `log.Fatal ends`
	}
	if err := file.Close(); err != nil {
		log.Fatalf("closing: %v", err) // want `log.Fatalf ends`
	}
	go func() {
		log.Fatal(err) // want `log.Fatal ends`
	}()
	return nil
})

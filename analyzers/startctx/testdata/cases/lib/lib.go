package lib

import (
	"context"
	"fmt"
)

func Watch(ctx context.Context) { go func() { <-ctx.Done() }() }

func Tag(ctx context.Context) { fmt.Println(ctx.Value("tag")) }

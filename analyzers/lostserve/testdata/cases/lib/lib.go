package lib

import (
	"net/http"
)

func Run() error { return http.ListenAndServe("", nil) }

func Spawn() { go Run() }

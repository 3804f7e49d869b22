package lib

import (
	"net/http"
)

func Run(address string) error { return http.ListenAndServe(address, nil) }

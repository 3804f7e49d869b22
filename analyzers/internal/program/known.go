package program

import (
	"go/types"
	"slices"
	"strings"
)

const (
	grpcPath       = "google.golang.org/grpc"
	natsServerPath = "github.com/nats-io/nats-server/v2/server"
	prometheusPath = "github.com/prometheus/client_golang/prometheus"
	errgroupPath   = "golang.org/x/sync/errgroup"
)

// These keys are recorded among the writes of a function, but name an action and not a
// variable. They reach its callers in the same way.
const (
	unregisters    = "(unregisters)"
	resetsTicker   = "(resets a ticker)"
	closesListener = "(closes a listener)"
	stopsProgram   = "(stops the program)"
)

type singleUse struct {
	resource Resource
	methods  []string
}

var closes = []string{"Close"}

// singleUseTypes lists, for each type, the methods that use a value up.
var singleUseTypes = map[string]singleUse{
	"net/http.Server":          {HTTPServer, []string{"Serve", "ServeTLS", "ListenAndServe", "ListenAndServeTLS", "Shutdown", "Close"}},
	grpcPath + ".Server":       {GRPCServer, []string{"Serve", "Stop", "GracefulStop"}},
	natsServerPath + ".Server": {NATSServer, []string{"Start", "Shutdown", "LameDuckShutdown"}},
	"os/exec.Cmd":              {Command, []string{"Start", "Run", "Output", "CombinedOutput"}},
	"time.Ticker":              {Ticker, []string{"Stop"}},

	"net.Listener":     {Listener, closes},
	"net.TCPListener":  {Listener, closes},
	"net.UnixListener": {Listener, closes},

	"os.File":       {File, closes},
	"io/fs.File":    {File, closes},
	"io.PipeReader": {File, []string{"Close", "CloseWithError"}},
	"io.PipeWriter": {File, []string{"Close", "CloseWithError"}},

	"net.Conn":                             {Connection, closes},
	"net.conn":                             {Connection, closes}, // embedded in TCPConn, UDPConn and UnixConn
	"net.PacketConn":                       {Connection, closes},
	"crypto/tls.Conn":                      {Connection, closes},
	"net/rpc.Client":                       {Connection, closes},
	"database/sql.DB":                      {Connection, closes},
	"database/sql.Conn":                    {Connection, closes},
	grpcPath + ".ClientConn":               {Connection, closes},
	"github.com/nats-io/nats.go.Conn":      {Connection, []string{"Close", "Drain"}},
	"github.com/jackc/pgx/v5.Conn":         {Connection, closes},
	"github.com/jackc/pgx/v5/pgxpool.Pool": {Connection, closes},

	prometheusPath + ".Registry":   {Registry, []string{"Register", "MustRegister"}},
	prometheusPath + ".Registerer": {Registry, []string{"Register", "MustRegister"}},
}

// passesThrough lists functions whose result wraps a parameter and ends with it, with
// the number of that parameter.
var passesThrough = map[string]int{
	"context.WithValue":                      1,
	"context.WithCancel":                     1,
	"context.WithCancelCause":                1,
	"context.WithTimeout":                    1,
	"context.WithTimeoutCause":               1,
	"context.WithDeadline":                   1,
	"context.WithDeadlineCause":              1,
	"os/signal.NotifyContext":                1,
	"crypto/tls.NewListener":                 1,
	"crypto/tls.Client":                      1,
	"crypto/tls.Server":                      1,
	"golang.org/x/net/netutil.LimitListener": 1,
	prometheusPath + "/promauto.With":        1,
}

// spawners run their function argument on another goroutine.
var spawners = []string{
	"sync.WaitGroup.Go", "time.AfterFunc", lifecyclePath + ".Go",
	errgroupPath + ".Group.Go", errgroupPath + ".Group.TryGo",
}

// handlerInstallers call their function argument later, for as long as the program runs.
var handlerInstallers = []string{
	"net/http.HandleFunc", "net/http.ServeMux.HandleFunc",
	"github.com/nats-io/nats.go.Conn.Subscribe", "github.com/nats-io/nats.go.Conn.QueueSubscribe",
}

var loggers = []string{
	"log", "log/slog", "go.uber.org/zap", "github.com/sirupsen/logrus", "github.com/rs/zerolog",
	"github.com/rs/zerolog/log", "github.com/golang/glog", "k8s.io/klog/v2", grpcPath + "/grpclog",
}

// known returns the effects of a function whose source is not analyzed, such as one of
// the standard library. It returns nil for any other.
func known(fn *types.Func) []Effect {
	if fn == nil || fn.Pkg() == nil {
		return nil
	}
	var effects []Effect
	name, pkg, sig := fn.Name(), fn.Pkg().Path(), fn.Signature()
	first, server := 1, pkg == "net/http" || pkg == "net/http/fcgi"
	if recv := sig.Recv(); recv != nil {
		first, server = 2, types.IsInterface(recv.Type())
		if t := singleUseTypes[typeName(recv.Type())]; slices.Contains(t.methods, name) {
			server = t.resource == HTTPServer || t.resource == GRPCServer
			effects = append(effects, usesUp(t.resource, name, Ref{Param: 1}))
		}
	}
	takesListener := sig.Params().Len() > 0 && typeName(sig.Params().At(0).Type()) == "net.Listener"
	if server && (strings.HasPrefix(name, "ListenAndServe") || takesListener && strings.HasPrefix(name, "Serve")) {
		effects = append(effects, Effect{Kind: Serves, Name: name, ErrorUse: Returned})
		if takesListener {
			effects = append(effects, Effect{Kind: calls, Resource: Listener, Name: "Close", Via: name, Ref: Ref{Param: first}})
		}
	}

	if isAccept(fn) {
		effects = append(effects, Effect{Kind: accepts, Ref: Ref{Param: 1}})
	}

	defaultRegistry := Ref{Global: prometheusPath + ".DefaultRegisterer", Path: []Step{load}}
	switch full := fullName(fn); {
	case full == "os.Exit", full == "syscall.Exit", isFatal(fn):
		effects = append(effects, Effect{Kind: Exits, Name: shortName(fn)})
	case isListen(fn):
		effects = append(effects, Effect{Kind: starts})
	case full == "net/rpc.Accept", full == "net/rpc.Server.Accept": // they log their error
		effects = append(effects, Effect{Kind: Serves, Name: shortName(fn), ErrorUse: Handled})
	case full == natsServerPath+".Run":
		effects = append(effects, usesUp(NATSServer, "server.Run", Ref{Param: 1}))
	case full == natsServerPath+".Server.WaitForShutdown":
		effects = append(effects, Effect{Kind: Waits, Name: name})
	case full == prometheusPath+".Register", full == prometheusPath+".MustRegister":
		effects = append(effects, usesUp(Registry, name, defaultRegistry))
	case strings.HasPrefix(full, prometheusPath+"/promauto.New"):
		effects = append(effects, usesUp(Registry, shortName(fn), defaultRegistry))
	case strings.HasPrefix(full, prometheusPath+"/promauto.Factory.New"):
		effects = append(effects, usesUp(Registry, name, Ref{Param: 1}))
	}
	return effects
}

// isListen reports whether fn is a function of the standard library that opens a port.
func isListen(fn *types.Func) bool {
	name := fullName(fn)
	return name == "net.ListenConfig.Listen" || name == "crypto/tls.Listen" ||
		strings.HasPrefix(name, "net.Listen") && fn.Signature().Recv() == nil
}

func usesUp(resource Resource, name string, r Ref) Effect {
	e := Effect{Kind: UsesUp, Resource: resource, Name: name, Ref: r}
	switch resource {
	case Registry:
		e.Guards = []string{unregisters}
	case Ticker:
		e.Guards = []string{resetsTicker}
	case HTTPServer, GRPCServer:
		e.Unconfirmed = strings.HasPrefix(name, "Serve")
	}
	return e
}

// isFatal recognizes the loggers' Fatal functions, also behind an interface.
func isFatal(fn *types.Func) bool {
	if !strings.HasPrefix(fn.Name(), "Fatal") {
		return false
	}
	if recv := fn.Signature().Recv(); recv != nil && types.IsInterface(recv.Type()) {
		// testing.TB has Fatal too, but none of these.
		return hasMethod(recv.Type(), "Info") || hasMethod(recv.Type(), "Infof") || hasMethod(recv.Type(), "Printf")
	}
	return slices.Contains(loggers, fn.Pkg().Path())
}

// actionKey returns the key of the action that a call of fn is, or "".
func actionKey(fn *types.Func) string {
	switch full := fullName(fn); {
	case strings.HasPrefix(full, prometheusPath+".") && fn.Name() == "Unregister":
		return unregisters
	case full == "time.Ticker.Reset":
		return resetsTicker
	case strings.HasPrefix(full, "net.") && strings.HasSuffix(full, "Listener.Close"):
		return closesListener
	case full == fxPath+".Shutdowner.Shutdown", full == lifecyclePath+".RequestStop", full == "os.Exit", full != "" && isFatal(fn):
		return stopsProgram
	}
	return ""
}

func isPanic(fn *types.Func) bool { return strings.HasPrefix(fn.Name(), "Panic") }

package httpserver_test

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"testing"

	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/tlstest"
)

func secure(authority *tlstest.Authority, files httpserver.TLS) func(*rig) {
	return func(r *rig) {
		r.config.TLS, r.transport.TLSClientConfig, r.transport.DisableKeepAlives = files, authority.Client(), true
	}
}

func TestMutualTLSAdmitsOnlyTheAuthorityInForce(t *testing.T) {
	t.Parallel()
	ours, clients, others := tlstest.New(t), tlstest.New(t), tlstest.New(t)
	pair := ours.Issue("server")
	r := serve(t, http2TLS, routes{"/": func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.TLS.PeerCertificates[0].Subject) }},
		secure(ours, httpserver.TLS{CertFile: pair.CertFile, KeyFile: pair.KeyFile, ClientCAFile: clients.File}))
	sessions := map[string]tls.ClientSessionCache{}
	as := func(pairs ...tlstest.Pair) answer {
		own, who := r.transport.Clone(), fmt.Sprint(pairs)
		sessions[who] = cmp.Or(sessions[who], tls.NewLRUClientSessionCache(1))
		own.TLSClientConfig = ours.Client(pairs...)
		own.TLSClientConfig.ClientSessionCache = sessions[who]
		return send(own, r.request(http.MethodGet, "/", nil))
	}
	friend, stranger := clients.Issue("friend"), others.Issue("stranger")
	as(friend).want(t, http.StatusOK, "CN=friend")
	if a := as(friend); a.err != nil || !a.tls.DidResume {
		t.Errorf("the session was not resumed: %v", a)
	}
	if as().err == nil || as(stranger).err == nil || !r.RequiresClientCerts() {
		t.Error("a client got in without a good certificate")
	}
	if r.logs.Len() > 0 {
		t.Errorf("strangers can write to the log: %v", r.logs.All())
	}
	check(t, os.Rename(others.File, clients.File))
	eventually(t, "the new authority is in force", func() bool { return as(stranger).err == nil })
	if as(friend).err == nil {
		t.Error("the old authority is still trusted, or its sessions are")
	}
}

func TestRenewedCertificatesArePickedUpAndHalfARenewalIsRiddenOut(t *testing.T) {
	t.Parallel()
	authority := tlstest.New(t)
	old, renewed := authority.Issue("old"), authority.Issue("renewed")
	r := serve(t, http1TLS, nil, secure(authority, httpserver.TLS{CertFile: old.CertFile, KeyFile: old.KeyFile}))
	presented := func() string {
		a := r.get("/")
		check(t, a.err)
		return a.tls.PeerCertificates[0].Subject.CommonName
	}
	check(t, os.Rename(renewed.CertFile, old.CertFile))
	check(t, r.restart())
	if name := presented(); name != "old" || r.logs.FilterMessageSnippet("keeping the TLS certificates").Len() != 1 {
		t.Errorf("presented %q, and logged %v", name, r.logs.All())
	}
	check(t, os.Rename(renewed.KeyFile, old.KeyFile))
	eventually(t, "the new certificate is presented", func() bool { return presented() == "renewed" })
}

func TestUnusableTLSFilesFailTheStartAndNameTheirKey(t *testing.T) {
	t.Parallel()
	authority := tlstest.New(t)
	a, b := authority.Issue("a"), authority.Issue("b")
	for want, files := range map[string]httpserver.TLS{
		"http.tls.key-file: open":                  {CertFile: a.CertFile, KeyFile: a.KeyFile + ".absent"},
		"http.tls.cert-file and http.tls.key-file": {CertFile: a.CertFile, KeyFile: b.KeyFile},
		"http.tls.client-ca-file":                  {CertFile: a.CertFile, KeyFile: a.KeyFile, ClientCAFile: a.KeyFile},
	} {
		wantError(t, newRig(t, http1TLS, nil, secure(authority, files)).controller.Start(t.Context()), want)
	}
}

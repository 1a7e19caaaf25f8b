package sweep

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
)

func TestAHealthCheckElsewhereGetsNoCredentials(t *testing.T) {
	answer := func(authorization string) *httptest.Server {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Authorization") != authorization || r.URL.Path != "/ready" {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))
		t.Cleanup(server.Close)
		return server
	}
	own, other := answer("Bearer secret"), answer("")
	for _, health := range []string{"/ready", own.URL + "/ready", other.URL + "/ready"} {
		_, err := startServer(t.Context(), &Server{Client: backend.Options{URL: own.URL, Header: []string{"Authorization: Bearer secret"}}, Health: health, StartTimeout: time.Minute}, "")
		if err != nil {
			t.Errorf("%s: %v", health, err)
		}
	}
}

package release

import (
	"os"
	"testing"

	"golang.org/x/tools/go/packages"

	"stepcheck/testdata/need"
)

// Checking types takes seconds, where compiling for another system takes minutes.
func TestTheModuleBuildsForOtherSystems(t *testing.T) {
	need.Time(t)
	for _, system := range []string{"windows", "darwin"} {
		env := append(os.Environ(), "GOOS="+system, "CGO_ENABLED=0")
		loaded, err := packages.Load(&packages.Config{Mode: packages.LoadAllSyntax, Tests: true, Dir: need.Root(t), Env: env}, "./...")
		if err != nil || len(loaded) == 0 {
			t.Fatalf("%s: loaded %d packages: %v", system, len(loaded), err)
		}
		for p := range packages.Postorder(loaded) {
			for _, err := range p.Errors {
				t.Errorf("%s: %v", system, err)
			}
		}
	}
}

// Release builds the archives of a release, with their checksums. From the module's folder:
//
//	go run ./.ci/release v1.2.0
package main

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

const allPlatforms = "linux/amd64,linux/arm64,darwin/amd64,darwin/arm64,windows/amd64,windows/arm64"

var plainVersion = regexp.MustCompile(`^[\w.+-]+$`)

func main() {
	log.SetFlags(0)
	out := flag.String("out", "dist", "the folder for the archives")
	platforms := flag.String("platforms", allPlatforms, "what to build for")
	flag.Parse()
	if flag.NArg() != 1 || !plainVersion.MatchString(flag.Arg(0)) {
		log.Fatal("usage: go run ./.ci/release [-out DIR] [-platforms OS/ARCH,...] VERSION")
	}
	err := release(*out, flag.Arg(0), strings.Split(*platforms, ","))
	if err != nil {
		log.Fatal("release: ", err)
	}
}

func release(out, version string, platforms []string) error {
	err := os.MkdirAll(out, 0o777)
	if err != nil {
		return err
	}
	var sums []byte
	for _, platform := range platforms {
		name, archive, err := build(version, platform)
		if err != nil {
			return fmt.Errorf("%s: %w", platform, err)
		}
		err = os.WriteFile(filepath.Join(out, name), archive, 0o666)
		if err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(archive), name)
		fmt.Println(filepath.Join(out, name))
	}
	return os.WriteFile(filepath.Join(out, "SHA256SUMS"), sums, 0o666)
}

// build returns one platform's archive and its file name.
func build(version, platform string) (name string, archive []byte, err error) {
	goos, goarch, _ := strings.Cut(platform, "/")
	stage, err := os.MkdirTemp("", "stepcheck-release-")
	if err != nil {
		return "", nil, err
	}
	defer os.RemoveAll(stage)

	name = fmt.Sprintf("stepcheck_%s_%s_%s", version, goos, goarch)
	dir := filepath.Join(stage, name) + string(filepath.Separator)
	env := []string{"CGO_ENABLED=0", "GOOS=" + goos, "GOARCH=" + goarch}
	stamp := "-ldflags=-s -w -X stepcheck/model.programVersion=" + version
	if _, err := goTool(env, "build", "-trimpath", stamp, "-o", dir, "./cmd/..."); err != nil {
		return "", nil, err
	}
	if err := addManual(dir); err != nil {
		return "", nil, err
	}
	if err := addLicenses(dir, env); err != nil {
		return "", nil, err
	}
	if goos == "windows" {
		archive, err = zipped(os.DirFS(stage))
		return name + ".zip", archive, err
	}
	archive, err = tarred(os.DirFS(stage))
	return name + ".tar.gz", archive, err
}

func goTool(env []string, args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	return string(out), err
}

package outdir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model/document"
)

var errLocked = errors.New("another command is writing there")

// A claim is one command's sole use of a folder.
type claim struct {
	path     string
	lock     *os.File // nil on a file system without locks
	command  string
	inputs   []string
	patterns []string

	manifest manifest
	unlisted bool // the folder has this command's results from before manifests, or from a run that was killed
}

// Claim is Create for the folder that a command was given. It refuses a folder that another
// command is writing to, and no file of the Dir may replace an input or what the command did not write.
//
// The patterns are globs of the files that the command may write or remove. They are checked at
// once, and until Discard the command may also write them by other means. The inputs are
// env.Inputs. Defer Discard.
func Claim(env *cli.Env, path string, patterns ...string) (*Dir, error) {
	d, err := Create(path)
	if err != nil {
		return nil, err
	}
	c := &claim{path: path, command: env.Command, inputs: env.Inputs, patterns: patterns}
	err = c.begin()
	if err != nil {
		_ = c.lock.Close()
		d.Discard()
		return nil, err
	}
	d.claim = c
	return d, nil
}

func (c *claim) begin() (err error) {
	c.lock, err = lock(c.path)
	if errors.Is(err, errLocked) {
		return fmt.Errorf("another command is writing to %s; wait for it, or name another --out", c.path)
	}
	killed := clearStages(c.path, true)
	c.manifest = readManifest(c.path)
	existing := c.matches()
	c.unlisted = (killed || !c.manifest.has(c.command)) && c.areOwnBySchema(existing)
	for _, name := range existing {
		err := c.check(name)
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *claim) matches() (names []string) {
	for _, pattern := range c.patterns {
		found, _ := fs.Glob(os.DirFS(c.path), pattern) // the patterns are the program's own
		names = append(names, found...)
	}
	return names
}

// areOwnBySchema reports whether the files include JSON, and all of it is of the command's kind.
func (c *claim) areOwnBySchema(names []string) bool {
	program, verb, _ := strings.Cut(c.command, " ")
	documents := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.HasPrefix(filepath.Ext(name), ".json") })
	for _, name := range documents {
		head := headOf(filepath.Join(c.path, name))
		if !Simulated.Match(head) && verb == "simulate" || !Schema(program+".").Match(head) && verb != "simulate" {
			return false
		}
	}
	return len(documents) > 0
}

// check refuses a name under which the folder has something that the command may not replace.
func (c *claim) check(name string) error {
	path := filepath.Join(c.path, name)
	info, err := os.Stat(path)
	if err != nil || info.IsDir() || info.Size() == 0 {
		return nil // nothing can be lost
	}
	listed, isListed := c.manifest.Files[name]
	var fault string
	switch {
	case slices.ContainsFunc(c.inputs, func(input string) bool { return document.SameFile(input, path) }):
		fault = "which is one of its inputs"
	case !isListed && !c.unlisted:
		fault = "which it did not write"
	case isListed && listed.Command != c.command:
		fault = "which " + listed.Command + " wrote"
	case isListed && !c.unlisted && listed.Digest != digestOf(path):
		fault = "which has been changed since it was written"
	default:
		return nil
	}
	return fmt.Errorf("this command would replace %s, %s; name another --out, or move that file", path, fault)
}

// note lists the files that are now the command's.
func (c *claim) note(committed ...string) {
	for _, name := range append(c.matches(), committed...) {
		c.manifest.Files[name] = listing{c.command, digestOf(filepath.Join(c.path, name))}
	}
	_ = c.manifest.write(c.path) // without it, the next run goes by the files' schemas
}

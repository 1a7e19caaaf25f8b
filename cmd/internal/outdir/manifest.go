package outdir

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/gofrs/flock"
)

const (
	manifestFile   = ".stepcheck-files.json"
	manifestSchema = "stepcheck.files/1"
)

// A manifest says which command wrote each file of a folder, and what it wrote.
type manifest struct {
	Schema string             `json:"schema"`
	Files  map[string]listing `json:"files"` // by slash-separated name
}

type listing struct {
	Command string `json:"command"`
	Digest  string `json:"digest"` // empty while a Record grows
}

// readManifest returns an empty one in place of one that is missing or damaged.
func readManifest(folder string) manifest {
	var m manifest
	data, _ := os.ReadFile(filepath.Join(folder, manifestFile))
	if json.Unmarshal(data, &m) != nil || m.Schema != manifestSchema || m.Files == nil {
		return manifest{manifestSchema, map[string]listing{}}
	}
	return m
}

// list adds to a folder's manifest, and drops the files that are gone.
func list(folder string, files map[string]listing) error {
	defer lockFolder(folder)()
	m := readManifest(folder)
	maps.Copy(m.Files, files)
	maps.DeleteFunc(m.Files, func(name string, _ listing) bool {
		_, err := os.Lstat(filepath.Join(folder, name))
		return err != nil
	})
	path := filepath.Join(folder, manifestFile)
	data, _ := json.Marshal(m) // it has only text
	err := os.WriteFile(path+".new", append(data, '\n'), 0o666)
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	return cannotWrite(path, err)
}

// Adopt lists a file, as it now is, as the command's own. It is for one that the user has asked to have replaced.
func Adopt(command, path string) error {
	path = resolved(path)
	return list(filepath.Dir(path), map[string]listing{filepath.Base(path): {command, digestOf(path)}})
}

// digestOf tells a file by its size, a hash of its start, and a checksum of the rest. A large
// one has the time of its last change in place of that, since reading it again would slow a replay.
func digestOf(path string) string {
	const headSize, large = 64 << 10, 8 << 20
	f, err := os.Open(path)
	if err != nil {
		return "unreadable"
	}
	defer f.Close()
	head, rest := sha256.New(), crc32.NewIEEE()
	first, _ := io.CopyN(head, f, headSize) // an error gives a digest that matches nothing
	info, err := f.Stat()
	if err == nil && info.Size() > large {
		return fmt.Sprintf("%d-%.8x-%d", info.Size(), head.Sum(nil), info.ModTime().UnixNano())
	}
	more, _ := io.Copy(rest, f)
	return fmt.Sprintf("%d-%.8x-%x", first+more, head.Sum(nil), rest.Sum(nil))
}

// folderLock returns a lock on a folder, or on a file in it where folders have none. It lasts
// until it is closed or the process ends. On a file system without locks, taking it fails.
func folderLock(folder string) *flock.Flock {
	if runtime.GOOS == "windows" {
		return flock.New(filepath.Join(folder, ".lock"))
	}
	return flock.New(folder, flock.SetFlag(os.O_RDONLY))
}

// lockFolder waits until no other command is changing the folder's manifest or stages.
func lockFolder(folder string) (unlock func()) {
	lock := folderLock(folder)
	_ = lock.Lock()
	return func() { _ = lock.Close() }
}

func isLocked(file string) bool {
	lock := flock.New(file, flock.SetFlag(os.O_RDONLY))
	free, err := lock.TryLock()
	return errors.Join(err, lock.Close()) == nil && !free
}

// mayReplace is the one rule: a command replaces or removes a file only if it wrote that file,
// the file has not changed since, and it is not one of the command's inputs.
func (d *Dir) mayReplace(m manifest, name string) error {
	path := filepath.Join(d.path, name)
	listed, isListed := m.Files[name]
	var fault string
	switch info, err := os.Stat(path); {
	case err != nil || info.IsDir():
		return nil
	case isAmong(d.inputs, path):
		fault = "which is one of its inputs"
	case isListed && listed.Digest == "" && isLocked(path):
		return fmt.Errorf("another command is writing to %s; name another place", path)
	case info.Size() == 0:
		return nil // nothing can be lost
	case !isListed:
		fault = "which it did not write"
	case listed.Command != d.command:
		fault = "which " + listed.Command + " wrote"
	case !strings.HasPrefix(digestOf(path), listed.Digest): // a stored digest may lack the last part
		fault = "which has been changed since it was written"
	default:
		return nil
	}
	return fmt.Errorf("this command would replace %s, %s; name another place, or move that file", path, fault)
}

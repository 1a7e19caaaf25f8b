// Package release has only tests: of the programs as they are installed, and of the manual.
package release

// Package project has no code. Its tests hold the repository to its promises:
// the recorded API, the direction of imports, the docs, and ways to install.
package project

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCommittedCodeIsWhatTheProtoFilesGenerate(t *testing.T) {
	const root = "../.."
	files, err := generate(root)
	if err != nil || len(files) == 0 {
		t.Fatalf("generated %d files: %v", len(files), err)
	}
	for _, f := range files {
		if committed, err := os.ReadFile(filepath.Join(root, f.GetName())); err != nil || string(committed) != f.GetContent() {
			t.Errorf("%s is out of date (%v): run make generate", f.GetName(), err)
		}
	}
}

func TestAMistakeIsReportedWithItsLine(t *testing.T) {
	root := t.TempDir()
	if err := os.WriteFile(filepath.Join(root, "bad.proto"), []byte("syntax = \"proto3\";\nmessage M { Missing m = 1; }\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := generate(root); err == nil || !strings.Contains(err.Error(), "bad.proto:2:") {
		t.Fatalf("got %v", err)
	}
}

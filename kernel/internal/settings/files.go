package settings

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keelson/keelson/kernel/config"
)

// maxFileSize bounds a configuration or secret file. It is what a Kubernetes ConfigMap
// can hold.
const maxFileSize = 1 << 20

// files holds the configuration files and the secret files of one reading, by path.
type files map[string]file

// file is what reading a path gave. It is comparable, which is how a change is found.
type file struct {
	text    string
	problem string // why it could not be read
	isPipe  bool   // it can be read only once, so its text is kept
}

// opener reads each file once for one reading of the configuration.
type opener struct {
	directory string
	earlier   files // nil at the start of the program
	files     files
}

func (o *opener) text(path string) (string, error) {
	f, opened := o.files[path]
	if !opened {
		f = o.earlier[path]
		if !f.isPipe {
			f = readFile(o.directory, path, o.earlier == nil)
		}
		o.files[path] = f
	}
	if f.problem != "" {
		return "", errors.New(f.problem)
	}
	return f.text, nil
}

// secret drops the line ending that an editor or echo adds. An empty file is an error,
// since an empty secret often means "no protection".
func (o *opener) secret(path string) (string, error) {
	text, err := o.text(path)
	if err == nil && strings.TrimSpace(text) == "" {
		err = fmt.Errorf("%s is empty", path)
	}
	return strings.TrimRight(text, "\r\n"), err
}

// readAgain returns what the same paths hold now.
func (all files) readAgain(directory string) files {
	o := &opener{directory: directory, earlier: all, files: files{}}
	for path := range all {
		_, _ = o.text(path) // a problem is recorded with the file
	}
	return o.files
}

// readFile accepts a pipe only at the start. Later, opening one could block every reload
// that follows.
func readFile(directory, path string, acceptsPipe bool) file {
	if directory != "" && !filepath.IsAbs(path) {
		path = directory + string(filepath.Separator) + path // Join would resolve ".." before a link
	}
	info, err := os.Stat(path)
	isPipe := err == nil && !info.Mode().IsRegular() && !info.IsDir()
	if isPipe && !acceptsPipe {
		return file{problem: path + " is not a regular file"}
	}
	text, err := readText(path)
	if err != nil {
		return file{problem: err.Error(), isPipe: isPipe}
	}
	return file{text: text, isPipe: isPipe}
}

func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxFileSize {
		return "", fmt.Errorf("%s is larger than the limit of %v", path, config.Size(maxFileSize))
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), data)
	return string(data), err
}

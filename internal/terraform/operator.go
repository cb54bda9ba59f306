package terraform

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/policy"
)

// A revision has two owners. Terraform replaces only its own file, and an operator only the others.

// split returns the operator's files of a revision, and Terraform's.
func split(files []policy.File) (own []policy.File, generated policy.File) {
	generated = emptyFile
	for _, f := range files {
		if f.Name == fileName && strings.HasPrefix(f.Text, header) {
			generated = f
		} else {
			own = append(own, f)
		}
	}
	return own, generated
}

// join puts Terraform's file last, so that the operator's entries win where order decides.
func join(own []policy.File, generated policy.File) []policy.File {
	if generated == emptyFile && len(own) > 0 {
		return own
	}
	return append(slices.Clone(own), generated)
}

// Hold keeps Terraform's writes waiting while an operator's revision is stored. Call the result when it is.
func (a *Adapter) Hold() (release func()) {
	a.turn.Lock()
	return func() {
		a.turn.Unlock()
		select {
		case a.revised <- struct{}{}:
		default:
		}
	}
}

// Complete returns an operator's files with Terraform's added as it is now.
// They may have come from an export, and so hold a copy of it.
func (a *Adapter) Complete(submitted []policy.File) ([]policy.File, error) {
	_, newest := a.fleet.Newest()
	_, published := split(newest)
	if published == emptyFile && len(a.current.Load().objects) == 0 {
		// Terraform has nothing here, so a copy of its file from elsewhere becomes the operator's own.
		files := slices.Clone(submitted)
		for i, f := range files {
			if !strings.Contains(f.Text, header) {
				continue
			}
			if files[i].Text = headerLine.ReplaceAllString(f.Text, "# Taken over from Terraform."); f.Name == fileName && files[i].Text != f.Text {
				files[i].Name += ".yaml"
			}
		}
		return files, nil
	}
	if !slices.ContainsFunc(submitted, hasContent) {
		return submitted, nil // The gate refuses an empty policy, and must not be misled by Terraform's part.
	}
	var own []policy.File
	for _, f := range submitted {
		f, err := withoutCopy(f, published)
		if err != nil {
			return nil, err
		}
		if hasContent(f) {
			own = append(own, f)
		}
	}
	return join(own, published), nil
}

// Restore returns the operator's files of an earlier revision, with Terraform's as it is now, and a warning if that was different.
func (a *Adapter) Restore(revision int, old []policy.File) ([]policy.File, policy.Problems, error) {
	_, newest := a.fleet.Newest()
	ownNow, published := split(newest)
	own, generated := split(old)
	if generated != published && slices.Equal(own, ownNow) {
		return nil, nil, refuse(http.StatusConflict,
			"revision %d differs from the newest only in Terraform's objects, which a rollback leaves alone; apply the earlier configuration with Terraform", revision)
	}
	files := join(own, published)
	if generated == published {
		return files, nil, nil
	}
	return files, policy.Problems{{
		Pos:     policy.Pos{File: fileName, Line: 1, Column: 1},
		Message: "Terraform's objects were different in that revision, and stay as they are now",
		Remedy:  "to take them back too, apply the earlier configuration with Terraform",
	}}, nil
}

// Admit refuses a revision whose operator's files do not pass with what Terraform has written and
// not yet published. The caller has called Hold.
func (a *Adapter) Admit(ctx context.Context, files []policy.File) error {
	own, published := split(files)
	if pending, faults := translate(a.current.Load().objects, false); faults == nil && pending.file != published {
		if _, err := a.fleet.Check(ctx, join(own, pending.file)); err != nil {
			return blame(err, pending.file)
		}
	}
	return nil
}

// Blame names the objects whose lines in the newest revision an operator's proposal was refused for.
func (a *Adapter) Blame(err error) error {
	_, newest := a.fleet.Newest()
	_, published := split(newest)
	return blame(err, published)
}

func blame(err error, generated policy.File) error {
	problems, ok := errors.AsType[policy.Problems](err)
	if !ok {
		return err
	}
	lines := strings.Split(generated.Text, "\n")
	problems = slices.Clone(problems)
	for i, p := range problems {
		if p.File == fileName && p.Line <= len(lines) {
			if at := strings.LastIndex(lines[p.Line-1], originMark); at >= 0 {
				problems[i].Message = "Terraform's " + lines[p.Line-1][at+len(originMark):] + ": " + p.Message
			}
		}
	}
	return problems
}

var (
	headerLine = regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(header))
	// copied matches Terraform's document in an export: from its header up to the next document.
	copied  = regexp.MustCompile(`(?m)(?:^---.*\n)?^(` + regexp.QuoteMeta(header) + `(?s:.*?))(^---|\z)`)
	content = regexp.MustCompile(`(?m)^[ \t]*(?:[^-#\s]|-[^-])|^---[ \t]+[^#\s]`)
)

func hasContent(f policy.File) bool { return content.MatchString(f.Text) }

// withoutCopy takes Terraform's document out of a file. One that was edited or is out of date is refused,
// since either it or Terraform's objects would be discarded.
func withoutCopy(f, published policy.File) (policy.File, error) {
	for at := copied.FindStringSubmatchIndex(f.Text); at != nil; at = copied.FindStringSubmatchIndex(f.Text) {
		if !slices.Equal(strings.Fields(f.Text[at[2]:at[3]]), strings.Fields(published.Text)) {
			return f, policy.Problems{{
				Pos:     policy.Pos{File: f.Name, Line: strings.Count(f.Text[:at[2]], "\n") + 1, Column: 1},
				Message: "this part belongs to Terraform, and differs from its objects as they are now",
				Remedy:  "delete the part, since those objects are kept in any case, and put additions of your own ahead of it",
			}}
		}
		f.Text = f.Text[:at[0]] + f.Text[at[3]:]
	}
	return f, nil
}

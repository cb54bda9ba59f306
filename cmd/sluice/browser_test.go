package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"sluice/internal/lab"
)

// browser is a real Chromium in the tests' own namespace, which has nothing but loopback.
// An exception in a page, or anything that the content security policy stops, fails the test.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func newBrowser(t *testing.T) *browser {
	path, err := exec.LookPath("chromium")
	if err != nil {
		t.Fatalf(`%v; run the tests with "make test", which fetches it`, err)
	}
	ctx, stop := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.IgnoreCertErrors, chromedp.WindowSize(1360, 900), chromedp.WSURLReadTimeout(2*time.Minute),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Env("HOME="+t.TempDir()))...)
	var mu sync.Mutex
	var faults []string
	ctx, _ = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventExceptionThrown:
			faults = append(faults, fmt.Sprintf("%+v", e.ExceptionDetails.Exception))
		case *runtime.EventConsoleAPICalled:
			faults = append(faults, fmt.Sprintf("%+v", e.Args[0]))
		case *log.EventEntryAdded:
			if e.Entry.Source == "security" {
				faults = append(faults, e.Entry.Text)
			}
		}
	}))
	t.Cleanup(func() {
		_ = chromedp.Cancel(ctx) // If it does not close, it is killed.
		stop()
		mu.Lock()
		defer mu.Unlock()
		for _, fault := range faults {
			t.Errorf("in the browser: %s", fault)
		}
	})
	if err := chromedp.Do(ctx); err != nil {
		t.Fatal(err)
	}
	return &browser{t, ctx}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, 90*time.Second)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.t.Fatalf("%v; the page says:\n%s", err, b.text("body"))
	}
}

// eval returns an expression's value as text.
func (b *browser) eval(expression string) string {
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	value, err := chromedp.Run(ctx, chromedp.Evaluate[string]("(async () => String(await ("+expression+")))()", chromedp.EvalAwaitPromise))
	if err != nil {
		return err.Error()
	}
	return value
}

// text returns what the matches of a selector show, with all white space as single spaces.
func (b *browser) text(selector string) string {
	return strings.Join(strings.Fields(b.eval(fmt.Sprintf(`[...document.querySelectorAll(%q)].map((e) => e.innerText ?? e.textContent).join(" ")`, selector))), " ")
}

// sees waits until the matches of a selector show all of some texts.
func (b *browser) sees(selector string, texts ...string) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, 90*time.Second)
	defer cancel()
	for _, text := range texts {
		if lab.Until(ctx, func() bool { return strings.Contains(b.text(selector), text) }) != nil {
			b.t.Fatalf("%s never showed %q, but %q; the page says:\n%s", selector, text, b.text(selector), b.text("body"))
		}
	}
}

func (b *browser) visit(place string) { b.eval(fmt.Sprintf("location.hash = %q", place)) }

// press focuses the button or link that has a text, and presses Enter.
func (b *browser) press(selector, text string) {
	b.t.Helper()
	b.sees(selector, text)
	b.eval(fmt.Sprintf(`[...document.querySelectorAll(%q)].find((e) => e.innerText.includes(%q)).focus()`, selector, text))
	b.do(chromedp.KeyEvent("\r"))
}

// enter types into the first input with a name.
func (b *browser) enter(name, text string) {
	b.t.Helper()
	b.do(chromedp.SendKeys(chromedp.CSS("input[name="+name+"]"), text))
}

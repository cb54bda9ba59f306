package live

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/addrset"
)

func at(seconds int) time.Time { return time.Date(2030, 1, 1, 0, 0, seconds, 0, time.UTC) }

func group(kind Type, members ...string) Group {
	return Group{Name: "g", Spec: Spec{Type: kind, Members: members}}
}

// expect checks a group's members, and that its problem has the given words, or with "" that it has none.
func expect(t *testing.T, g Group, members, problem string) {
	t.Helper()
	if !g.Members.Equal(addrset.MustParse(members)) {
		t.Errorf("members are %.200s, want %.200s", g.Members, members)
	}
	if !strings.Contains(g.Problem, problem) || problem == "" && g.Problem != "" {
		t.Errorf("problem is %q, want %q", g.Problem, problem)
	}
}

func TestFailuresBackOff(t *testing.T) {
	for kind, want := range map[Type][]int{
		Feed: {60, 120, 240, 480, 960, 1920, 3600, 3600},
		DNS:  {5, 10, 20, 40, 80, 160, 320, 320},
	} {
		g := group(kind, "a")
		var waits []int
		for range want {
			g = g.Fail("down", at(0))
			waits = append(waits, int(g.Next.Sub(at(0)).Seconds()))
		}
		if !slices.Equal(waits, want) {
			t.Errorf("%s waits %v, want %v", kind, waits, want)
		}
	}
}

func TestChangesAreNewestFirstAndBounded(t *testing.T) {
	g := group(Feed, "a")
	for i := range 30 {
		g = g.WithLists(one(blocks(1+i/2)), at(i))
	}
	if len(g.Changes) != rememberedChanges || !reflect.DeepEqual(g.Changes[0], Change{at(28), 1, 0, new(g.Members.Len())}) {
		t.Errorf("changes are %v", g.Changes)
	}
}

func TestGroupsSurviveJSON(t *testing.T) {
	for _, g := range []Group{
		group(Feed, "a").WithLists(one(blocks(20)), at(0)).WithLists(one(blocks(2)), at(1)),
		group(DNS, "a").WithAnswers(says(60, "192.0.2.1 2001:db8::1"), at(0)).WithAnswers(says(0, ""), at(1)),
	} {
		data, err := json.Marshal(g)
		var back Group
		if err == nil {
			err = json.Unmarshal(data, &back)
		}
		accepted, ok := back.Accept(at(2))
		if err != nil || !ok || !accepted.Complete() || !back.Members.Equal(g.Members) || !back.Spec.SameMembers(g.Spec) ||
			!reflect.DeepEqual(back.Parts, g.Parts) || !reflect.DeepEqual(back.Leases, g.Leases) {
			t.Errorf("%s came back as %+v, %v", data, back, err)
		}
	}
}

func TestRedefinedKeepsWhatIsKnownOfMembersThatStay(t *testing.T) {
	names := group(DNS, "a", "b").WithAnswers(map[string]Answer{"a": answer(60, "192.0.2.1"), "b": answer(60, "192.0.2.9")}, at(0))
	if names = names.Redefined(group(DNS, "a").Spec); names.Complete() {
		t.Error("it is complete before it was resolved")
	}
	expect(t, names.WithAnswers(says(60, "192.0.2.3"), at(1)), "192.0.2.1 192.0.2.3", "")

	feed := group(Feed, "a").WithLists(one(blocks(500)), at(0))
	spec := group(Feed, "a", "b").Spec
	lists := map[string]List{"a": {Addrs: addrset.MustParse(blocks(50))}, "b": {}}
	expect(t, feed.Redefined(spec).WithLists(lists, at(1)), blocks(500), "shrank")
	spec.Filter = Filter{"region": {"north"}}
	expect(t, feed.Redefined(spec).WithLists(lists, at(1)), blocks(50), "")
}

func TestRedact(t *testing.T) {
	for location, want := range map[string]string{
		"https://me:secret@feeds.example/list?key=secret": "https://feeds.example/list?...",
		"lists/what?.txt": "lists/what?.txt",
	} {
		if got := Redact(location); got != want {
			t.Errorf("%s became %s", location, got)
		}
	}
}

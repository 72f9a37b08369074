package plan

import (
	"slices"

	"github.com/lowbit-go/lowbit/internal/family"
)

// tiedPair returns the word embedding and the head that the config ties to it.
// Either may be nil.
func (p *planner) tiedPair() (words, head *Item) {
	if !p.family.Tied || p.family.TiedHead() == "" {
		return nil, nil
	}
	for _, it := range p.Items {
		if len(it.Entry.Shape) != 2 || it.stack != nil {
			continue
		}
		if _, isExpert := family.ExpertOf(it.Name); isExpert {
			continue
		}
		switch r := p.family.Role(it.Name, it.Entry.Shape); {
		case r.Words && words == nil:
			words = it
		case r.Kind == family.Head && slices.Contains(p.family.Names(it.Name), p.family.TiedHead()):
			head = it
		}
	}
	return words, head
}

// addTiedHead gives a tied head an item of its own, if it is to be quantized or
// its embedding is. With no rule of its own it follows the embedding.
func (p *planner) addTiedHead() {
	if !p.Format.Layout.Mixed {
		return
	}
	words, head := p.tiedPair()
	if words == nil {
		return
	}
	name := p.family.TiedHead() + ".weight"
	if head != nil {
		name = head.Name
	}
	_, own := family.Split(family.Module(name))
	w := p.wishFor(name)
	ruled := w.rule < len(p.rules) && p.spells(w, family.Role{Kind: family.Head, Marker: own})
	dense := w.skipped || ruled && p.formats[w.rule] == nil
	if !words.Quantized() && (!ruled || dense) {
		return
	}
	if head == nil {
		head = &Item{Name: name, Entry: words.Entry}
		p.Items = append(p.Items, head)
		p.sortItems()
	}
	if ruled {
		p.noteUsed(w)
	}
	switch {
	case dense, !ruled && words.Format.Verbatim && head.Entry == words.Entry && p.Model.Tensor(name+"_scale") == nil:
		p.leaveDense(head, reasonSkipped)
	case ruled && (!words.converted() || *p.formats[w.rule] != *p.formats[words.rule]):
		p.decide(head, Fate{Action: Quantize, Format: p.formats[w.rule], rule: w.rule})
	case head.Entry == words.Entry || words.converted():
		head.Fate = words.Fate
	}
}

// settleTie keeps the tie if the head can share the embedding's codes, or if
// neither is quantized after all.
func (p *planner) settleTie() {
	words, head := p.tiedPair()
	if words == nil || head == nil {
		return
	}
	added := head.Entry == words.Entry
	switch {
	case !words.Quantized() && !head.converted():
		p.Items = slices.DeleteFunc(p.Items, func(it *Item) bool { return added && it == head })
	case words.Format == head.Format && words.Format.SharesTable():
		head.scalesOnly = added
	case added || words.converted() || head.converted() && head.rule < len(p.rules):
		p.untied = true
		p.warnf("the head is no longer tied to the embedding, and each is stored: loaders share them only if both are dense, or under a rule of int8 or fp8 for the embedding alone")
	}
}

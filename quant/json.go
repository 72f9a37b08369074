package quant

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/lowbit-go/lowbit/internal/recipe"
)

// MarshalJSON returns the recipe in full, as [Save] stores it, or null for the
// zero Recipe. The object's fields are not for editing, and later releases will read it.
func (r Recipe) MarshalJSON() ([]byte, error) {
	if r == (Recipe{}) {
		return []byte("null"), nil
	}
	return json.Marshal(r.spec())
}

// UnmarshalJSON takes what MarshalJSON returned, or the name of a preset as a
// string. After null or an error, r is as it was.
func (r *Recipe) UnmarshalJSON(text []byte) error {
	if r == nil {
		return errors.New("quant: cannot read a recipe into a nil pointer")
	}
	var spec recipe.Spec
	var name *string
	err := json.Unmarshal(text, &name)
	switch {
	case err != nil:
		err = decodeStrictly(text, &spec)
	case name == nil:
		return nil
	default:
		spec, err = recipe.Preset(*name)
	}
	if err == nil {
		err = spec.Check()
	}
	if err != nil {
		return fmt.Errorf("quant: cannot read a recipe: %w", err)
	}
	*r = Recipe(recipe.Seal(spec))
	return nil
}

// decodeStrictly refuses unknown fields, since ignoring a later release's setting would change the bits.
func decodeStrictly(text []byte, value any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	return decoder.Decode(value)
}

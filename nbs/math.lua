-- Each formula becomes a span that KaTeX typesets in the browser (math.html) from its `data-tex` attribute.
-- The span's text is plain, since it is what the search index stores.

local function format_plain_text(formula)
  local document = pandoc.Pandoc({ pandoc.Plain({ formula }) })
  local text = select(2, pandoc.log.silence(function() return pandoc.write(document, "plain") end))
  if formula.mathtype == "DisplayMath" or text:find("[$\\_^]") then
    return "…"
  end
  return (text:gsub("%s+", " "):gsub(" $", ""))
end

function Math(formula)
  local mode = formula.mathtype == "DisplayMath" and "formula-display" or "formula-inline"
  return pandoc.Span(format_plain_text(formula), { class = "formula " .. mode, ["data-tex"] = formula.text })
end
